// The device code that the pushing allreduce kernels share.
#pragma once

#include "algorithms/concepts.cuh"
#include "algorithms/grids.cuh"
#include "compute/vector.cuh"
#include "device/header.cuh"
#include "device/push.cuh"

namespace car {

/// In an allreduce the other blocks hear from all peers, so block 0 need not hold back the next
/// kernel until it has the headers.
__device__ inline void letOtherBlocksLaunchDependents() {
  if (blockIdx.x == 0 && gridDim.x > 1) {
    pdlLaunchDependents();
  }
}

/// A header block does only this. Lean kernels branch here first, to keep their data's path short.
template <Epilogue E>
__device__ __forceinline__ void onlyExchangeHeaders(const Group& group, const FusedTask& task,
                                                    const E& epilogue) {
  if (task.rollCallThreads == 0) {
    letOtherBlocksLaunchDependents();
  }
  Step step(group);
  if (step.block() == 0) {
    HeaderExchange(step, task.signature).exchange();
  }
  epilogue.finish(step);
}

/// Block 0 exchanges the headers around `send`, so that they travel beside its data.
template <class Send>
__device__ __forceinline__ void sendWithHeaders(Step& step, const Signature& signature,
                                                const Send& send) {
  const HeaderExchange headers(step, signature);
  headers.send();
  send();
  if (step.block() == 0) {
    headers.receive();
  }
}

/// Reduces the peers' pushed vectors into this rank's `own`, none of which may be `kEmpty`.
/// `slotOf(k, sender)` returns the slot of a peer's counterpart of `own.value[k]`.
template <int kCapacity, int kCount, Reducer R, class SlotOf>
__device__ __forceinline__ void reducePushed(ThreadStep& step, uint32_t end, const R& reducer,
                                             Batch<kCount>& own, const SlotOf& slotOf) {
  // The order of two terms makes no difference, except to the payload of a NaN in float64.
  constexpr bool kOwnFirst = kCapacity == 2 && sizeof(typename R::Element) < sizeof(double);
  const Group& group = step.group();
  Vector values[kCount][kCapacity];
  Vector prefetched[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    prefetched[k] = reducer.prefetch(own.index[k]);
  }
  step.stall(Point::kRead);
  PushSlots<kCapacity>(step).receive([&](const auto& body) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if constexpr (kOwnFirst) {
        const int peer = 1 - group.rank;
        body(values[k][1], {own.index[k] < end, peer, slotOf(k, peer), {}});
      } else {
#pragma unroll
        for (int rank = 0; rank < kCapacity; ++rank) {
          const bool isOwn = rank == group.rank;
          body(values[k][rank],
               {!isOwn && hasRank<kCapacity>(group, rank) && own.index[k] < end, rank,
                slotOf(k, rank), isOwn ? own.value[k] : neutral<typename R::Element>()});
        }
      }
    }
  });
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if constexpr (kOwnFirst) {
      values[k][0] = own.value[k];
    }
    own.value[k] = reducer.reduce(values[k], group.worldSize, prefetched[k], own.index[k]);
  }
}

}  // namespace car
