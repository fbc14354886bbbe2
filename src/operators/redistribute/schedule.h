// How a reduce-scatter, an allgather, an all-to-all or a broadcast is carried out.
#pragma once

#include <optional>

#include "plan/planner.h"

namespace car {

/// The properties of such a call that are the same on all ranks.
struct MoveSpec {
  bool reduces() const { return kind == Operator::kReduceScatter; }
  bool isEven(int worldSize) const { return longest * worldSize == whole; }

  Operator kind;
  DType dtype;
  ReduceOp op = ReduceOp::kSum;
  Codec codec = Codec::kNone;
  /// These count the elements of all parts and of the longest. Both are 0 for kUnevenAllToAll,
  /// where no rank knows them.
  int64_t whole = 0;
  int64_t longest = 0;
};

enum class MoveMethod : uint8_t {
  /// The first two are one kernel over the heaps, `kStaged` is local steps around exchanges, and
  /// `kWhole` is one call of NCCL.
  kPushed,
  kStreamed,
  kStaged,
  kWhole,
};

struct MoveSchedule {
  Route route;
  MoveMethod method;
};

/// Returns the most bytes that a pushed part may have.
constexpr size_t partPushLimit(int worldSize) {
  return worldSize <= 2 ? kMiB : twoShotPushLimit(worldSize) / worldSize;
}

/// Returns the most bytes of a part that this group pushes, unless it pushes none.
std::optional<size_t> mostPushedBytes(const Topology& topology);

/// Returns the bytes of a part of `count` elements that travels whole. Codes are padded to vectors.
size_t wireBytesOf(int64_t count, DType dtype, Codec codec);

MoveSchedule schedule(const Topology& topology, const MoveSpec& spec);

/// This form is for a call that reduces nothing, and whose route has been chosen.
MoveSchedule schedule(const Topology& topology, const MoveSpec& spec, Route route);

}  // namespace car
