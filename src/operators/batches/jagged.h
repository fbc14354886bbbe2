// Sends each rank's bags of indices to the owners of their tables' shards.
#pragma once

#include "format/bad_index.h"
#include "operators/batches/sized_exchange.h"

namespace car {

/// A message has a Finding, the sender's count of indices for each rank, where each bag starts, the
/// indices, and their weights. It has room for as many as the capacity, so no host needs a count.
struct JaggedFormat {
  /// These four return bytes from a message's start.
  CAR_INLINE int64_t startsAt() const {
    return padded(int64_t{sizeof(Finding)} + (ranks * int64_t{sizeof(int64_t)}));
  }
  CAR_INLINE int64_t indicesAt(int64_t bags) const {
    return startsAt() + padded((bags + 1) * int64_t{sizeof(int32_t)});
  }
  CAR_INLINE int64_t weightsAt(int64_t bags, int64_t count) const {
    return indicesAt(bags) + padded(count * indexBytes);
  }
  CAR_INLINE int64_t end(int64_t bags, int64_t count) const {
    return weightsAt(bags, count) + padded(count * weightBytes);
  }

  int64_t roomFor(int64_t bags) const { return end(bags, capacity); }

  CAR_INLINE static int64_t padded(int64_t bytes) { return roundUp<int64_t>(bytes, kVectorBytes); }

  int64_t ranks;
  int64_t capacity;
  /// Indices travel as int32 if every shard's rows allow that. Without weights, those have 0 bytes.
  int64_t indexBytes;
  int64_t weightBytes;
  DType weightType;
};

/// The running call checks the lengths and the indices. If any rank has a bad one, all report it.
struct JaggedAllToAll {
  CallPlan plan(const Topology& topology) { return exchange.plan(topology); }
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  struct Tensors {
    /// This has the lengths of the input, or the offsets of the output.
    Layout bags;
    Layout indices;
    std::optional<Layout> weights;
  };

  int rank;
  Owners owners;
  std::vector<Interval> rows;
  Sizes tableRows;
  Tensors input;
  bool isPadded;
  Tensors output;
  JaggedFormat format;
  SizedExchange exchange;
};

JaggedAllToAll checkedJagged(const JaggedInput& input, const ShardPlacement& placement,
                             const ShardRows& rows, const JaggedOutput& output, Member self);

}  // namespace car
