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
  /// How many share each host's heaps, if the group has the hierarchical route. Else 0.
  int ranksOnHost = 0;
  bool peersOverPcie = false;
  std::string hardware{};
  /// Empty unless one was given for this hardware.
  Tuning tuning{};

  bool hasHeaps() const { return whyNoPeerMemory.empty() || heapsOnHost; }
};

enum class Method : uint8_t {
  /// Fused kernels over the heaps.
  kPushOneShot,
  kPushTwoShot,
  kPullOneShot,
  kPullTwoShot,
  kStreamedTwoShot,
  /// Local steps around exchanges, over shared memory, the heaps or NCCL.
  kStagedOneShot,
  kStagedTwoShot,
  /// NCCL's own reduction.
  kNcclAllreduce,
  kHierarchical,
};

struct Schedule {
  Route route;
  Method method;
};

/// The largest message that can be pushed, and so the size of a push slot: SGLang's crossovers on
/// Hopper. It pushes up to 16 MB between two ranks; the slots here stop at the default `max_bytes`.
CAR_INLINE constexpr size_t pushLimit(int worldSize) {
  if (worldSize <= 2) {
    return kDefaultMaxBytes;
  }
  return worldSize <= 4 ? 384 * kKiB : 128 * kKiB;
}

/// The largest that can be pushed in two shots.
constexpr size_t twoShotPushLimit(int worldSize) {
  if (worldSize <= 2) {
    return 0;
  }
  return worldSize <= 4 ? kMiB : 512 * kKiB;
}

/// `pushLimit` for a lookup's rows. Each has one sender, so they may fill all peers' slots, and
/// more.
CAR_INLINE constexpr size_t rowPushLimit(int worldSize) {
  return worldSize <= 2 ? pushLimit(worldSize) : 4 * kMiB;
}

/// Throws std::invalid_argument if the group cannot run the algorithm that `spec` asks for.
Schedule schedule(const Topology& topology, const AllreduceSpec& spec);

/// The group that a part is summed in on the hierarchical route: one rank of each host.
Topology betweenHosts(const Topology& topology);

/// On the custom route.
Method customMethod(const Topology& topology, const AllreduceSpec& spec, bool mayPush = true);

/// For an allreduce that is a step of a larger operator.
Method stagedMethod(const Topology& topology, const AllreduceSpec& spec);

/// For a call on tables, or a linear one, whose output has `bytes`. NCCL would send more, and fuse
/// nothing, so where there are heaps it takes only what is above a `max_bytes` that was asked for.
Route fusedRoute(const Topology& topology, size_t bytes);

/// Up to this size, the rows of a lookup may be pushed.
size_t rowsPushedUpTo(const Topology& topology);

/// `schedule`, for people.
Plan explain(const Topology& topology, const AllreduceSpec& spec);

}  // namespace car
