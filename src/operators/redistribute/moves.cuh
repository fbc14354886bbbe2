// What the two kernels of moves.h share.
#pragma once

#include "operators/redistribute/move_kernels.h"
#include "operators/redistribute/pitched_span.cuh"

namespace car {

/// In place of an element type, for a kernel that reduces nothing.
struct Copied {};

template <class T>
inline constexpr bool kReduces = !std::is_same_v<T, Copied>;

/// For `Step::finish`.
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
