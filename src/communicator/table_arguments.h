// Checks the arguments of the table operators, as arguments.h does. Indices and offsets, which are
// in host memory, throw std::out_of_range.
#pragma once

#include "collective/lookups.h"
#include "collective/sparse_allreduce.h"

namespace car {

template <class Call>
struct Checked {
  Call call;
  /// It covers the tables' shapes and, for lookups, the indices.
  TableSpec spec;
};

Checked<Embedding> checkedEmbedding(const Shard& shard, const TensorView& indices,
                                    const TensorView& output, OutOfRange outOfRange);

Checked<EmbeddingBags> checkedBags(std::span<const Shard> shards, const TensorView& indices,
                                   const TensorView& offsets, const TensorView& output,
                                   const BagOptions& options, int worldSize);

Checked<SparseAllreduce> checkedSparse(const TensorView& indices, const TensorView& values,
                                       int64_t tableRows, const SparseOptions& options);

}  // namespace car
