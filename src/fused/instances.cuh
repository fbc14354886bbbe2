// The instantiations of a fused kernel: each dtype, with room for 2, 4 or 8 ranks in registers.
// The operator, the bias and the exact world size are run-time arguments.
#pragma once

#include "compute/launch.cuh"
#include "format/dtype.h"
#include "fused/fused.h"

namespace car {

/// Returns `Family::kernel<T, kCapacity>()`, which is null if the family lacks the dtype.
template <class Family>
typename Family::Kernel instanceFor(DType dtype, int worldSize) {
  return visit(dtype, [&]<class T>(T /*type*/) {
    if (worldSize <= 2) {
      return Family::template kernel<T, 2>();
    }
    if (worldSize <= 4) {
      return Family::template kernel<T, 4>();
    }
    return Family::template kernel<T, kMaxPeers>();
  });
}

template <class Family>
void loadInstances(int worldSize) {
  for (const DType dtype : kDTypes) {
    if (const auto kernel = instanceFor<Family>(dtype, worldSize)) {
      preload(kernel);
    }
  }
}

}  // namespace car
