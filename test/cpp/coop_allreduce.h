// An allreduce of float32 from the device library alone, in a kernel that is shaped like a GEMM's.
#pragma once

#include "operators/descriptor.h"

namespace car::test {

struct CoopAllreduce {
  /// The grid has three dimensions and far more than kMaxBlocks blocks.
  static constexpr int kBlocks = 5 * 6 * 7;

  /// Each of the threads that take the step sums four elements.
  int64_t count() const { return int64_t{kBlocks} * (inTile ? 32 : 64) * 4; }

  CallPlan plan(const Topology& /*topology*/) const {
    return {signatureOf(AllreduceSpec{.count = count()}), Route::kCustom, count() * sizeof(float)};
  }

  static void runOnCpu(const CpuCall& /*on*/) { throw Error("this test is for GPUs"); }
  void queueOnGpu(const GpuCall& on) const;

  const void* input;
  void* output;
  /// Whether a thread_block_tile of one warp takes the step, or a WarpSpan of two.
  bool inTile;
};

}  // namespace car::test
