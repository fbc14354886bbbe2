// Lookups in tables whose rows are spread over the ranks. Their outputs are dense.
//
// On the CPU, the checks include the values of the indices and offsets, for which they throw
// std::out_of_range, and the signature covers them. On a GPU, the kernels check those values.
#pragma once

#include "format/bags.h"
#include "format/table_row.h"
#include "operators/descriptor.h"

namespace car {

struct Embedding {
  CallPlan plan(const Topology& topology) const;
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  Table table;
  Elements indices;
  Layout output;
  OutOfRange outOfRange;
  DigestedSpec spec{};
};

struct EmbeddingBags {
  CallPlan plan(const Topology& topology) const;
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  /// This sends nothing, and writes the sums of this rank's rows to an output of `sumType`.
  void poolOnCpu() const;

  Sums sumsInOutput() const {
    return {output.data, output.dtype, width(), bags.batch, output.count};
  }

  /// Returns the number of columns in a sample, which has the tables' sums side by side.
  int64_t width() const;
  DType sumType() const;

  std::vector<Table> tables;
  Bags bags;
  Layout output;
  BagMode mode;
  OutOfRange outOfRange;
  Codec codec;
  bool scatter;
  DigestedSpec spec{};
};

Embedding checkedEmbedding(const Shard& shard, const TensorView& indices, const TensorView& output,
                           OutOfRange outOfRange, const Topology& topology);

EmbeddingBags checkedBags(std::span<const Shard> shards, const TensorView& indices,
                          const TensorView& offsets, const TensorView& output,
                          const BagOptions& options, const Topology& topology);

}  // namespace car
