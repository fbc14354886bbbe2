// An allreduce that is followed by a residual and an RMSNorm, and perhaps by FP8 quantization.
#pragma once

#include "car/norm.h"
#include "operators/allreduce/allreduce.h"

namespace car {

/// The local step that follows the allreduce.
struct NormTask {
  /// Flat. It holds the sum, and gets the residual added.
  Layout sums;
  std::optional<Layout> residual;
  /// One row's.
  Layout weight;
  double eps;
  double weightOffset;

  /// Flat, with the dtype of `sums`. Null if the result is FP8.
  std::byte* normed = nullptr;

  uint8_t* codes = nullptr;
  std::optional<Layout> scales{};
  /// Never 0 where there are elements.
  int64_t blockSize = 0;
  std::optional<Layout> staticScale{};
};

struct NormedAllreduce {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  /// Its output is the task's `sums`.
  Allreduce sum;
  NormTask task;
  DigestedSpec spec;
};

NormedAllreduce checkedNorm(const TensorView& input, const TensorView& weight,
                            const TensorView& normed, const TensorView& residualOut,
                            const NormOptions& options);

NormedAllreduce checkedNorm(const TensorView& input, const TensorView& weight,
                            const Fp8Output& normed, const TensorView& residualOut,
                            const NormOptions& options);

}  // namespace car
