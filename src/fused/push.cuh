// What the pushing kernels share. The data is its own signal: an empty word is all ones.
//
// Steps alternate between two sets of slots. A rank ends a step only with every peer's header,
// which the peer sent after emptying the slots of the step before. So those are free for the next.
#pragma once

#include "exchange/sentinel.cuh"
#include "fused/epilogue.cuh"

namespace car {

/// Block 0 has only the headers, if the others can take all vectors at once.
inline uint32_t sparedBlocks(const Group& group, uint32_t vectors, uint32_t threads = kMaxThreads) {
  return vectors <= (group.maxBlocks - 1) * threads ? 1 : 0;
}

/// In an allreduce the other blocks hear from all peers, so the headers need not delay the next
/// kernel's start.
__device__ inline void leaveAdmissionToOthers() {
  if (blockIdx.x == 0 && gridDim.x > 1) {
    admitNextKernel();
  }
}

/// All that such a block does. Plain kernels branch to it first, so that their data's path is
/// short.
template <class Epilogue>
__device__ __forceinline__ void onlyCompareHeaders(const Group& group, const FusedTask& task,
                                                   const Epilogue& epilogue) {
  leaveAdmissionToOthers();
  Step step(group);
  step.compareHeaders(task.signature);
  epilogue.finish(step);
}

/// Vector `i` of this step's set of slots.
template <int kCapacity>
__device__ __forceinline__ Vector* inSlots(std::byte* heap, const Step& step, uint32_t i) {
  constexpr uint32_t kSetVectors = HeapMap::slotSetBytes(kCapacity) / kVectorBytes;
  constexpr uint32_t kFirst = HeapMap::kSlots / kVectorBytes;
  return reinterpret_cast<Vector*>(heap) + (kFirst + (step.slotSet() * kSetVectors) + i);
}

/// Block 0 exchanges the headers around `send`, so that they travel beside its data.
template <class Send>
__device__ __forceinline__ void sendWithHeaders(Step& step, const Signature& signature,
                                                const Send& send) {
  const int peer = static_cast<int>(threadIdx.x);
  const bool signals = blockIdx.x == 0 && step.isPeer(peer);
  Signature ours = signature;
  if (signals) {
    ours = step.signedWithRefusals(signature);
    step.sendHeader(peer, ours);
  }
  send();
  if (signals) {
    step.receiveHeader(peer, ours);
  }
}

/// Where a vector comes from. One that is not awaited is `otherwise`, which is not empty.
struct Arrival {
  bool awaited;
  int sender;
  Vector* slot;
  Vector otherwise;
};

/// Waits for some vectors, and empties their slots again. `forEach(body)` calls `body(value, its
/// arrival)` for each.
template <class ForEach>
__device__ __forceinline__ void receivePushed(Step& step, const ForEach& forEach) {
  const auto poll = [&] {
    forEach([](Vector& value, const Arrival& from) {
      value = loadRelaxedOr(from.awaited, from.slot, from.otherwise);
    });
    bool complete = true;
    forEach([&](Vector& value, const Arrival& /*from*/) { complete &= !isEmpty(value); });
    return complete;
  };
  const auto late = [&] {
    int found = 0;
    forEach(
        [&](Vector& value, const Arrival& from) { found = isEmpty(value) ? from.sender : found; });
    return found;
  };
  if (!step.await(poll, late)) [[unlikely]] {
    // So that no value has to be kept in registers through a look around.
    forEach([](Vector& value, const Arrival& /*from*/) { value = {}; });
    return;
  }
  step.stall(Point::kEmptying);
  forEach([&](Vector& /*value*/, const Arrival& from) {
    storeRelaxedIf(from.awaited && step.keeps(Guard::kEmptying), from.slot, {kEmpty, kEmpty});
  });
}

/// Reduces the peers' pushed vectors with this rank's own, which is not empty. `slotOf(k, sender)`
/// has the others of `own.value[k]`, and the result takes its place.
template <int kCapacity, int kCount, class Epilogue, class SlotOf>
__device__ __forceinline__ void reducePushed(Step& step, const Group& group, uint32_t end,
                                             const Epilogue& epilogue, Placed<kCount>& own,
                                             const SlotOf& slotOf) {
  // The order of two makes no difference, except to the payload of a NaN in float64.
  constexpr bool kOwnFirst = kCapacity == 2 && sizeof(typename Epilogue::Element) < sizeof(double);
  Vector values[kCount][kCapacity];
  Vector fetched[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    fetched[k] = epilogue.fetch(own.index[k]);
  }
  step.stall(Point::kRead);
  receivePushed(step, [&](const auto& body) {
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
                slotOf(k, rank), isOwn ? own.value[k] : neutral<typename Epilogue::Element>()});
        }
      }
    }
  });
  admitNextKernel();
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if constexpr (kOwnFirst) {
      values[k][0] = own.value[k];
    }
    own.value[k] = epilogue.settle(values[k], group.worldSize, fetched[k], own.index[k]);
  }
}

}  // namespace car
