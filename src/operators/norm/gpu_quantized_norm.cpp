#include "compute/cuda_compute.h"
#include "operators/checks.h"
#include "operators/norm/block_kernels.h"
#include "operators/norm/gpu_norm.h"
#include "operators/norm/quantized_norm.h"

namespace car {

// In the staged form, a failure's NaN passes from the sums to the scales and the codes.
void QuantizedNorm::queueOnGpu(const GpuCall& on) const {
  norm.checkForGpu();
  if ((reinterpret_cast<uintptr_t>(blocks.codes) | reinterpret_cast<uintptr_t>(blocks.scales)) %
          kVectorBytes !=
      0) {
    refuse("codes and scales must be aligned to ", kVectorBytes, " bytes on a GPU");
  }
  CudaCompute compute(on.stream);
  const Borrowed global =
      globalScale ? flattened(*globalScale, compute, beforeSending(on.memory)) : nullptr;
  const FlatBlocks flat{blocks, reinterpret_cast<const float*>(global.get())};
  if (isOnePlainKernel(norm, on)) {
    queueWithKernel(norm, on, [&](const FusedCall& sum, const FlatNorm& rows) {
      fusedQuantizedNorm(sum, rows, flat);
    });
    return;
  }
  if (holdsRows(norm)) {
    NormCopies copies;
    const FlatNorm rows = flatten(norm.task, on, copies);
    norm.sum.queueOnGpu(on);
    normalizeToBlocks(rows, flat, on.stream);
    return;
  }
  Borrowed room;
  const NormedAllreduce plain = withResultIn(room, on.memory);
  plain.queueOnGpu(on);
  quantizeOnGpu(plain.task.normed, plain.task.sums.dtype, flat, on.stream);
}

}  // namespace car
