// The hooks by which race tests stall the protocol or drop its guards, in a build with CAR_HOOKS.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

namespace car {

#ifdef CAR_HOOKS
inline constexpr bool kHasHooks = true;
#else
inline constexpr bool kHasHooks = false;
#endif

/// The points in the protocol just before which a test can stall a rank.
enum class Point : uint8_t {
  kNone,
  /// The rank clears a new heap.
  kClearing,
  kHeader,
  /// The rank writes data for its peers.
  kSend,
  kFlag,
  /// The rank reads its peers' data.
  kRead,
  kEmptying,
  /// The rank reads its peers' results.
  kGather,
  kEnd,
};

enum class Guard : uint8_t {
  kNone,
  kHeaderWait,
  kSecondSlots,
  kEmptying,
  kOpeningFlag,
  kClosingFlag,
  kRoundFlag,
  kAbortCheck,
  kTileWait,
  kRingWait,
  kRollCall,
};

struct Hooks {
  Point stallAt;
  Guard dropped;
  uint32_t stallMs;
  /// A new communicator counts this many steps as done.
  uint64_t steps;
};

/// These are the hooks of this process. A GPU's kernels get a copy at set-up.
inline Hooks hooks{};

inline void stall(Point point) {
  if (kHasHooks && hooks.stallAt == point) {
    std::this_thread::sleep_for(std::chrono::milliseconds(hooks.stallMs));
  }
}

inline bool keeps(Guard guard) {
  return !kHasHooks || hooks.dropped != guard;
}

}  // namespace car
