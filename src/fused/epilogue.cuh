// The end of a fused allreduce: what becomes of the sums. A kernel takes any class like StoreSums.
#pragma once

#include "compute/walk.cuh"
#include "exchange/step.cuh"
#include "fused/fused.h"

namespace car {

/// Some vectors of a thread's, each with its index in the message, or one beyond its end.
template <int kCount>
struct Placed {
  uint32_t index[kCount];
  Vector value[kCount];
};

struct NoEnding {};

/// The hot case: sums of whole vectors, with no bias. Its kernels have no code for the rest, which
/// matters after another kernel has filled the instruction caches.
inline bool isPlain(const FusedTask& task) {
  return task.reduction.op == ReduceOp::kSum && task.reduction.bias.data == nullptr &&
         task.bytes % kVectorBytes == 0;
}

__device__ inline LocalSpan poisonedBy(const FusedTask& task) {
  return {task.poisoned, task.poisonedBytes};
}

template <class T, bool kPlain>
class StoreSums {
 public:
  using Element = T;

  /// The kernel's last argument.
  using Task = NoEnding;

  /// Whether two blocks must fit in a multiprocessor's registers.
  static constexpr bool kIsLight = true;

  /// Whether the message ends with a whole vector.
  static constexpr bool kIsWhole = kPlain;

  static constexpr bool kIsPlainSum = kPlain;

  /// It comes before the wait for earlier kernels, so it touches no memory.
  __device__ StoreSums(const Group& /*group*/, const FusedTask& sum, const Task& /*task*/)
      : sum_(sum) {}

  __device__ Walk walk() const { return Walk::flat(sum_.spared); }

  /// Starts the loads that all results need.
  __device__ void open() {}

  /// Starts the load of what `settle` needs besides the ranks' values.
  __device__ Vector fetch(uint32_t /*index*/) const { return {}; }

  /// Only one rank does this in two-shot, and sends the result.
  template <int kCapacity>
  __device__ __forceinline__ Vector settle(const Vector (&values)[kCapacity], int sources,
                                           Vector /*fetched*/, uint32_t index) const {
    const Reduction plain{sum_.reduction.dtype, ReduceOp::kSum, {}};
    return reduceVectors<T>(values, sources, kPlain ? plain : sum_.reduction, index);
  }

  /// All ranks do this with all results.
  __device__ void keep(uint32_t index, Vector result) const {
    if constexpr (kPlain) {
      storeNowIf(index < output().vectors(), reinterpret_cast<Vector*>(sum_.output) + index,
                 result);
    } else if (index < output().vectors()) {
      output().store(index, result);
    }
  }

  /// A result that this thread has kept, if `conclude` needs it.
  __device__ Vector recall(uint32_t /*index*/) const { return {}; }

  /// Follows `keep` for all results. Threads with the same lead call it together.
  template <int kCount>
  __device__ void conclude(Step& /*step*/, const Placed<kCount>& /*results*/) const {}

  __device__ void finish(Step& step) const { step.finish(poisonedBy(sum_), sum_.reduction.dtype); }

 private:
  __device__ LocalSpan output() const { return {sum_.output, sum_.bytes}; }

  const FusedTask& sum_;
};

template <class T>
concept SummedInFloat32 = std::is_same_v<Accumulator<T>, float>;

// By these names a profiler shows the kernels.

template <SummedInFloat32 T>
struct PlainSums : StoreSums<T, true> {
  using StoreSums<T, true>::StoreSums;
};

template <class T>
struct AnyReduction : StoreSums<T, false> {
  using StoreSums<T, false>::StoreSums;
};

/// A vector of the input, or zeros.
template <class Epilogue>
__device__ __forceinline__ Vector loadInputIf(bool wanted, const FusedTask& task, uint32_t index) {
  if constexpr (Epilogue::kIsWhole) {
    return loadNowIf(wanted, reinterpret_cast<const Vector*>(task.input) + index);
  } else {
    return wanted ? LocalSpan(task.input, task.bytes).load(index) : Vector{};
  }
}

/// These need no look at the group for the lower half of a capacity, which all its groups fill.
template <int kCapacity>
__device__ bool hasRank(const Group& group, int rank) {
  return rank <= kCapacity / 2 || rank < group.worldSize;
}

template <int kCapacity>
__device__ bool hasPeerAt(const Group& group, int turn) {
  return hasRank<kCapacity>(group, turn + 1);
}

/// Only the first `kNew` have yet to be kept.
template <int kNew, class Epilogue, int kCount>
__device__ __forceinline__ void deliver(Step& step, Epilogue& epilogue,
                                        const Placed<kCount>& results) {
#pragma unroll
  for (int n = 0; n < kNew; ++n) {
    epilogue.keep(results.index[n], results.value[n]);
  }
  epilogue.conclude(step, results);
}

}  // namespace car
