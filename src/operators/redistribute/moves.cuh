// The device code that the kernels of move_kernels.h share.
#pragma once

#include "device/header.cuh"
#include "operators/redistribute/move_kernels.h"
#include "operators/redistribute/pitched_span.cuh"

namespace car {

/// This stands in for the element type of a kernel that reduces nothing.
struct Copied {};

template <class T>
inline constexpr bool kReduces = !std::is_same_v<T, Copied>;

/// All threads of a block, or its first warp, call this.
__device__ inline void receiveAndCheckSplits(Step& step,
                                             const HeaderExchange<ChecksumTerm>& headers,
                                             const MoveTask& task) {
  if (step.thread() < kWarp) {
    checkTiling(step, task.splits, headers.receive().term, Cause::kOtherSplits);
  }
}

/// A `Poison` for `Step::finish`, which fills all parts that this rank receives or keeps.
struct PoisonParts {
  __device__ void operator()(uint32_t thread, uint32_t threads) const {
    const uint64_t bits = poisonFor(task.reduction.dtype, task.bytePoison);
#pragma unroll 1
    for (int rank = 0; rank <= kMaxPeers; ++rank) {
      const PitchedSpan& part = rank < kMaxPeers ? task.received[rank] : task.kept;
      for (uint32_t i = thread; i < part.vectors(); i += threads) {
        storeTo(part, i, {bits, bits});
      }
    }
  }

  const MoveTask& task;
};

}  // namespace car
