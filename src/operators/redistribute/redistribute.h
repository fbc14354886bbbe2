// Reduce-scatter, allgather, all-to-all and broadcast. In each of them, a rank has a part of a
// tensor for every rank, and takes one from every rank.
#pragma once

#include "car/collectives.h"
#include "operators/checks.h"
#include "operators/descriptor.h"
#include "operators/redistribute/schedule.h"

namespace car {

struct Rearrangement {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;
  void runInSteps(const Steps& steps) const;

  /// There is a part for each rank, or one for all.
  std::vector<Layout> sent;
  /// There is a part from each rank, or in a reduce-scatter one for their sum.
  std::vector<Layout> received;
  /// A failure poisons this.
  Layout output;
  MoveSpec spec;
  Signature signature{};
  MoveMethod method{};
  /// An all-to-all without a codec may have a count for each rank, in the device's memory. Only
  /// that many elements of a flat part then need arrive. NCCL sends whole parts all the same.
  const int64_t* sentCounts = nullptr;
};

Rearrangement checkedReduceScatter(const TensorView& input, const TensorView& output,
                                   const ReduceScatterOptions& options, Member self);
Rearrangement checkedAllGather(const TensorView& input, const TensorView& output,
                               const AllGatherOptions& options, Member self);
Rearrangement checkedAllToAll(const TensorView& input, const TensorView& output,
                              const AllToAllOptions& options, Member self);
Rearrangement checkedBroadcast(const TensorView& tensor, int root, Member self);

}  // namespace car
