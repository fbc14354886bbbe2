// Queues the experts' allreduce. A fused kernel has the grid and the messages of the kernel that it
// replaces, so ranks may differ in whether their tensors suit it.

#include "compute/cuda_compute.h"
#include "operators/allreduce/gpu_allreduce.h"
#include "operators/checks.h"
#include "operators/experts/expert_kernels.h"
#include "operators/experts/experts.h"
#include "operators/norm/gpu_norm.h"

namespace car {
namespace {

bool canFuse(const FlatExperts& experts, const Allreduce& sum) {
  return rowOf(sum.schedule.method).form == Form::kPushed && elementBytes(experts.dtype) == 2 &&
         suitWarps(experts);
}

// Returns `sum` with the input that this has filled.
Allreduce combineFor(const GpuCall& on, const FlatExperts& experts, Allreduce sum) {
  readFromProductsIfPulled(on, sum);
  combineOnGpu(on.group, experts, sum.input.data, on.stream);
  return sum;
}

void sumExperts(const GpuCall& on, const FlatExperts& experts, const Allreduce& sum) {
  if (!canFuse(experts, sum)) {
    combineFor(on, experts, sum).queueOnGpu(on);
    return;
  }
  queueWithKernel(sum, on, [&](const FusedCall& call) {
    if (!fusedExpertSum(call, experts)) {
      combineOnGpu(on.group, experts, sum.input.data, on.stream);
      queueSum(call);
    }
  });
}

}  // namespace

void ExpertAllreduce::queueOnGpu(const GpuCall& on) const {
  checkAlignedForGpu(sum.output, "output");
  CudaCompute compute(on.stream);
  ExpertTask::Copies copies;
  sumExperts(on, experts.flatten(compute, on.memory, copies), sum);
}

void NormedExperts::queueOnGpu(const GpuCall& on) const {
  norm.checkForGpu();
  CudaCompute compute(on.stream);
  ExpertTask::Copies copies;
  const FlatExperts flat = experts.flatten(compute, on.memory, copies);
  if (canFuse(flat, norm.sum) && isOnePlainKernel(norm, on)) {
    queueWithKernel(norm, on, [&](const FusedCall& call, const FlatNorm& rows) {
      if (!fusedExpertNorm(call, flat, rows)) {
        combineOnGpu(on.group, flat, norm.sum.input.data, on.stream);
        fusedNorm(call, rows, NormOutputs::of(rows));
      }
    });
    return;
  }
  if (!isFused(norm, on)) {
    NormCopies normCopies;
    const FlatNorm rows = flatten(norm.task, on, normCopies);
    sumExperts(on, flat, norm.sum);
    normalizeOnGpu(on.group, rows, on.stream);
    return;
  }
  NormedAllreduce staged = norm;
  staged.sum = combineFor(on, flat, norm.sum);
  staged.queueOnGpu(on);
}

}  // namespace car
