// The instantiations of a fused kernel: each dtype, with room for 2, 4 or 8 ranks in registers.
// The operator, the bias and the exact world size are run-time arguments. A plain sum or norm of
// the types that models use has instances of its own.
#pragma once

#include "format/dtype.h"
#include "fused/epilogue.cuh"

namespace car {

template <int kRanks>
struct Capacity {};

template <class Body>
auto withCapacity(int worldSize, const Body& body) {
  if (worldSize <= 2) {
    return body(Capacity<2>{});
  }
  return worldSize <= 4 ? body(Capacity<4>{}) : body(Capacity<kMaxPeers>{});
}

/// Returns `Family::kernel<T, kCapacity>()`, which is null if the family lacks the dtype.
template <class Family>
typename Family::Kernel instanceFor(DType dtype, int worldSize) {
  return visit(dtype, [&]<class T>(T /*type*/) {
    return withCapacity(worldSize, []<int kCapacity>(Capacity<kCapacity> /*room*/) {
      return Family::template kernel<T, kCapacity>();
    });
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

/// For a family whose `kernel` takes an epilogue in place of the type. It has the types that
/// `Epilogue` accepts.
template <class Family, template <class> class Epilogue>
struct Ending {
  using Kernel = typename Family::Kernel;

  template <class T, int kCapacity>
  static Kernel kernel() {
    if constexpr (requires { typename Epilogue<T>; }) {
      return Family::template kernel<Epilogue<T>, kCapacity>();
    } else {
      return nullptr;
    }
  }
};

/// `Plain` serves the hot case, where the family has it for the dtype, and `Any` the rest.
template <class Family, template <class> class Plain, template <class> class Any>
struct Instances {
  static typename Family::Kernel of(DType dtype, int worldSize, bool isPlain) {
    const auto plain = isPlain ? instanceFor<Ending<Family, Plain>>(dtype, worldSize) : nullptr;
    return plain != nullptr ? plain : instanceFor<Ending<Family, Any>>(dtype, worldSize);
  }

  static void load(int worldSize) {
    loadInstances<Ending<Family, Plain>>(worldSize);
    loadInstances<Ending<Family, Any>>(worldSize);
  }
};

template <class Family>
typename Family::Kernel sumInstanceFor(const FusedTask& task, int worldSize) {
  return Instances<Family, PlainSums, AnyReduction>::of(task.reduction.dtype, worldSize,
                                                        isPlain(task));
}

template <class Family>
void loadSumInstances(int worldSize) {
  Instances<Family, PlainSums, AnyReduction>::load(worldSize);
}

}  // namespace car
