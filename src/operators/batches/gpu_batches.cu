// The staged forms on a GPU.

#include "operators/batches/gpu_steps.cuh"
#include "operators/batches/staged_jagged.h"
#include "operators/batches/staged_pooled.h"

namespace car {

void JaggedAllToAll::queueOnGpu(const GpuCall& on) const {
  jagged::run(*this, GpuSteps(on));
  if (output.weights) {
    on.poisonIfFailed(*output.weights);
  }
}

void PooledAllToAll::queueOnGpu(const GpuCall& on) const {
  pooled::run(*this, GpuSteps(on));
}

void PooledLookup::queueOnGpu(const GpuCall& on) const {
  pooled::run(*this, GpuSteps(on),
              [&](const TensorView& sums) { bagsInto(sums, on.resources.topology).poolOnGpu(on); });
}

}  // namespace car
