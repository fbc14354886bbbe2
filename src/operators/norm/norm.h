// An allreduce that is followed by a residual and an RMSNorm, and perhaps by FP8 quantization.
#pragma once

#include "car/norm.h"
#include "operators/allreduce/allreduce.h"

namespace car {

/// The local step that follows the allreduce.
struct NormTask {
  /// `sums` is flat. It holds the allreduce's result, and the residual is added to it.
  Layout sums;
  std::optional<Layout> residual;
  Layout weight;
  double eps;
  double weightOffset;

  /// `normed` is flat, with the dtype of `sums`. It is null if the result is FP8.
  std::byte* normed = nullptr;

  uint8_t* codes = nullptr;
  std::optional<Layout> scales{};
  /// With FP8 this is never 0: a scale for each row is a block of the row's width.
  int64_t blockSize = 0;
  std::optional<Layout> staticScale{};
};

struct NormedAllreduce {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  /// The allreduce writes to the task's `sums`.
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
