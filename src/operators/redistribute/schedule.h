// How a reduce-scatter, an allgather, an all-to-all or a broadcast is carried out.
#pragma once

#include "plan/planner.h"

namespace car {

/// What all ranks share about such a call.
struct MoveSpec {
  bool reduces() const { return kind == Operator::kReduceScatter; }
  bool isEven(int worldSize) const { return longest * worldSize == whole; }

  Operator kind;
  DType dtype;
  ReduceOp op = ReduceOp::kSum;
  Codec codec = Codec::kNone;
  /// The counts of all parts together, and of the longest. No rank knows those of kUnevenAllToAll,
  /// which has zeros.
  int64_t whole = 0;
  int64_t longest = 0;
};

enum class MoveMethod : uint8_t {
  /// One kernel over the heaps.
  kPushed,
  kStreamed,
  /// Local steps around exchanges.
  kStaged,
  /// One call of NCCL.
  kWhole,
};

struct MoveSchedule {
  Route route;
  MoveMethod method;
};

/// The most that a part may have if it is pushed.
constexpr size_t partPushLimit(int worldSize) {
  return worldSize <= 2 ? kMiB : twoShotPushLimit(worldSize) / worldSize;
}

/// The size of a part of `count` elements as it travels whole. Codes fill their last vector.
size_t wireBytesOf(int64_t count, DType dtype, Codec codec);

MoveSchedule schedule(const Topology& topology, const MoveSpec& spec);

}  // namespace car
