// A GEMM that is followed by an allreduce of its product, as in a row-parallel linear layer, and
// perhaps by a residual and an RMSNorm.
#pragma once

#include "operators/linear/gemm_task.h"
#include "operators/linear/tiles.h"
#include "operators/norm/norm.h"

namespace car {

struct Linear {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  GemmTask gemm;
  /// The allreduce runs in place, on the output.
  Allreduce sum;
  DigestedSpec spec;
  TilePlan tiles{};
};

struct NormedLinear {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  /// The output of both is residual_out, and the norm's allreduce is the linear call's.
  Linear linear;
  NormedAllreduce norm;
  bool asAllreduceRmsNorm;
};

/// `output` is called `argument`.
Linear checkedLinear(const Matrix& input, const Matrix& weight, const TensorView& output,
                     const LinearOptions& options, const char* argument = "output");

NormedLinear checkedNormedLinear(const Matrix& input, const Matrix& weight,
                                 const TensorView& normWeight, const TensorView& normed,
                                 const TensorView& residualOut, const LinearNormOptions& options);

/// Queues the GEMM and the bias of `call` on the current GPU, and sends nothing.
void queueLocally(const Linear& call, int gpu, Stream stream, const Borrow& borrow);

}  // namespace car
