// What race tests do to the protocol: stall it, and take its protections out. Only a build with
// CAR_HOOKS looks at these.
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

/// A stall comes just before one of these.
enum class Point : uint8_t {
  kNone,
  /// Clearing a new heap.
  kClearing,
  kHeader,
  /// Writing data for the peers.
  kSend,
  kFlag,
  /// Reading the peers' data.
  kRead,
  kEmptying,
  /// Reading the peers' results.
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
};

struct Hooks {
  Point stallAt;
  Guard dropped;
  uint32_t stallMs;
  /// How many steps a new communicator counts as done.
  uint64_t steps;
};

/// This process's. A GPU's kernels get a copy at set-up.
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
