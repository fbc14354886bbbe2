// Sends each owner's pooled sums to the ranks whose samples they are, and looks them up first.
#pragma once

#include <limits>

#include "format/bad_index.h"
#include "operators/batches/sized_exchange.h"
#include "operators/embedding/embedding.h"

namespace car {

/// An owner has a row of its shards' sums for every sample of all ranks. Each rank has a row of the
/// packed sums of all owners for each of its own samples.
struct PooledExchange {
  PooledExchange(Owners itsOwners, Columns itsColumns, int itsRank, DigestedSpec spec,
                 DType wireType, bool isReverse);

  /// Both matrices have `wireType`, and the shapes below.
  Rearrangement between(const TensorView& owned, const TensorView& packed) const;

  /// Whether a fused kernel can take the call, which all ranks answer alike after `plan`.
  bool canFuse() const;

  std::array<int64_t, 2> ownedShape() const { return {owners.samples(), columns.widthOf(rank)}; }
  std::array<int64_t, 2> packedShape() const { return {batch(), columns.packedWidth()}; }
  std::array<int64_t, 2> resultShape() const { return {batch(), columns.width}; }
  int64_t batch() const { return owners.batches[rank]; }

  Owners owners;
  Columns columns;
  int rank;
  bool reverse;
  SizedExchange exchange;
};

struct PooledAllToAll {
  CallPlan plan(const Topology& topology) { return pooled.exchange.plan(topology); }
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  PooledExchange pooled;
  /// In reverse, `result` is the input and `owned` the output.
  TensorView owned;
  TensorView result;
};

/// All ranks learn of an owner's bad index or offset. The sums that it spoils are NaN.
struct PooledLookup {
  CallPlan plan(const Topology& topology) { return pooled.exchange.plan(topology); }
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  /// Returns the bags of this rank's shards, whose float32 `sums` have the owned shape.
  EmbeddingBags bagsInto(const TensorView& sums, const Topology& topology) const;

  PooledExchange pooled;
  std::vector<Shard> shards;
  TensorView indices;
  TensorView offsets;
  std::optional<TensorView> weights;
  /// This has 1 for each feature that takes means.
  Sizes areMeans;
  std::optional<Layout> lengths;
  Layout output;
};

/// Returns what a mean divides by. A negative length gives NaN.
CAR_INLINE float divisorOfMean(int64_t length) {
  return length < 0 ? std::numeric_limits<float>::quiet_NaN()
                    : static_cast<float>(std::max<int64_t>(length, 1));
}

/// Returns the report of an owner's own bad index or offset, as all ranks give it.
CAR_INLINE BadIndex ofOwner(BadIndex own, int64_t owner) {
  using About = BadIndex::About;
  own.about = own.about == About::kIndex ? About::kOwnersIndex : About::kOwnersOffset;
  own.rank = owner;
  return own;
}

PooledAllToAll checkedPooled(const TensorView& input, const ShardPlacement& placement,
                             const ShardColumns& columns, const TensorView& output,
                             const PooledOptions& options, Member self);

PooledLookup checkedPooledLookup(std::span<const Shard> shards, const TensorView& indices,
                                 const TensorView& offsets, const ShardPlacement& placement,
                                 const ShardColumns& columns, const TensorView& output,
                                 const PooledLookupOptions& options, Member self);

}  // namespace car
