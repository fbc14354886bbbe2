// The instantiations of a fused kernel: each dtype, with room for 2, 4 or 8 ranks in registers.
// The operator, the bias and the exact world size are run-time arguments. A plain sum of the types
// that models use has instances of its own.
#pragma once

#include "format/dtype.h"
#include "fused/epilogue.cuh"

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

/// For a family whose `kernel` takes a StoreSums in place of the type.
template <class Family, bool kPlain>
struct OverSums {
  using Kernel = typename Family::Kernel;

  template <class T, int kCapacity>
  static Kernel kernel() {
    if constexpr (kPlain && !std::is_same_v<Accumulator<T>, float>) {
      return nullptr;
    } else {
      using Sums = std::conditional_t<kPlain, PlainSums<T>, AnyReduction<T>>;
      return Family::template kernel<Sums, kCapacity>();
    }
  }
};

template <class Family>
typename Family::Kernel sumInstanceFor(const FusedTask& task, int worldSize) {
  const DType dtype = task.reduction.dtype;
  const auto plain =
      isPlain(task) ? instanceFor<OverSums<Family, true>>(dtype, worldSize) : nullptr;
  return plain != nullptr ? plain : instanceFor<OverSums<Family, false>>(dtype, worldSize);
}

template <class Family>
void loadSumInstances(int worldSize) {
  loadInstances<OverSums<Family, true>>(worldSize);
  loadInstances<OverSums<Family, false>>(worldSize);
}

}  // namespace car
