// A GEMM that is followed by an allreduce of its product, as in a row-parallel linear layer.
#pragma once

#include "car/linear.h"
#include "operators/allreduce/allreduce.h"
#include "operators/linear/tiles.h"

namespace car {

/// The input times the transposed weight.
struct GemmTask {
  Matrix input;
  Matrix weight;
  DType productType;
  std::optional<Layout> inputScale{};
  std::optional<Layout> weightScale{};
};

struct Linear {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  GemmTask gemm;
  /// The allreduce runs in place, on the output.
  Allreduce sum;
  DigestedSpec spec;
  const std::function<void()>& multiplyOnCpu;
  TilePlan tiles{};
};

Linear checkedLinear(const Matrix& input, const Matrix& weight, const TensorView& output,
                     const LinearOptions& options);

}  // namespace car
