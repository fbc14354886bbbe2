// The jagged all-to-all on a GPU.

#include "operators/batches/gpu_steps.cuh"
#include "operators/batches/staged_jagged.h"

namespace car {

void JaggedAllToAll::queueOnGpu(const GpuCall& on) const {
  jagged::run(*this, GpuSteps(on));
  if (output.weights) {
    on.poisonIfFailed(*output.weights);
  }
}

}  // namespace car
