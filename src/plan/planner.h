// Which route and algorithm a call takes, and why: pure functions of what all ranks share.
#pragma once

#include <string>

#include "car/communicator.h"
#include "format/numeric.h"
#include "plan/signature.h"

namespace car {

/// The most ranks that the peer-memory kernels serve.
inline constexpr int kMaxPeers = 8;

inline constexpr size_t kDefaultMaxBytes = 8 * kMiB;

/// What set-up found. It is the same on all ranks.
struct Topology {
  int worldSize = 1;
  DeviceType device = DeviceType::kCpu;
  bool deterministic = false;
  std::optional<size_t> maxBytes{};
  /// Whether a GPU group's heaps are in pinned host memory, for want of peer memory.
  bool heapsOnHost = false;
  /// Why a GPU group lacks each. Empty if it has it.
  std::string whyNoPeerMemory{};
  std::string whyNoNccl{};

  bool hasHeaps() const { return whyNoPeerMemory.empty() || heapsOnHost; }
};

enum class Method : uint8_t {
  /// Fused kernels over the heaps.
  kPushOneShot,
  kPullOneShot,
  kPullTwoShot,
  kStreamedTwoShot,
  /// Local steps around exchanges, over shared memory, the heaps or NCCL.
  kStagedOneShot,
  kStagedTwoShot,
  /// NCCL's own reduction.
  kNcclAllreduce,
};

struct Schedule {
  Route route;
  Method method;
};

/// The largest message that is pushed, and so the size of a push slot: SGLang's crossovers on
/// Hopper. It pushes up to 16 MB between two ranks; the slots here stop at the default `max_bytes`.
CAR_INLINE constexpr size_t pushLimit(int worldSize) {
  if (worldSize <= 2) {
    return kDefaultMaxBytes;
  }
  return worldSize <= 4 ? 384 * kKiB : 128 * kKiB;
}

/// Throws std::invalid_argument if the group cannot run the algorithm that `spec` asks for.
Schedule schedule(const Topology& topology, const AllreduceSpec& spec);

/// `schedule`, for people.
Plan explain(const Topology& topology, const AllreduceSpec& spec);

}  // namespace car
