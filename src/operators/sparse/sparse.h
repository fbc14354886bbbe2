// The sparse allreduce, which sums rows of a table when each rank has its own choice of rows.
//
// 1. Each rank groups its repeats, and all ranks learn which rows each has.
// 2. Where those differ, each rank sends the sums of its groups to all. Where they overlap enough,
//    an allreduce of all touched rows sends less. Both give the same bits.
#pragma once

#include "car/tables.h"
#include "operators/descriptor.h"

namespace car {

/// The running call checks the indices. If any rank has a bad one, all throw std::out_of_range.
struct SparseAllreduce {
  CallPlan plan(const Topology& topology) const;
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;
  void runInSteps(const Steps& steps, const SparseAllocator& allocator) const;

  Layout indices;
  Layout values;
  /// A row has this many elements.
  int64_t width;
  int64_t tableRows;
  SparseOptions options;
  const SparseAllocator& allocate;
  uint64_t digest = 0;
};

SparseAllreduce checkedSparse(const TensorView& indices, const TensorView& values,
                              int64_t tableRows, const SparseAllocator& allocate,
                              const SparseOptions& options);

}  // namespace car
