// Small parts are pushed: one crossing of the link, and no barrier.
//
// 1. Each rank writes each peer's part to its slot in that peer's heap.
// 2. It polls its own heap's slots for the peers' parts, and stores or reduces them.
//
// A move keeps every bit, but a word of all ones cannot be pushed. It travels without its top bit,
// and a vector with a word like that has its top bits follow in a second slot.
#pragma once

#include "algorithms/push.cuh"
#include "operators/redistribute/moves.cuh"

namespace car {

__device__ inline bool isAmbiguous(Vector pushed) {
  return pushed.low == kEmpty >> 1 || pushed.high == kEmpty >> 1;
}

__device__ __noinline__ inline Vector loadAnywhere(const PitchedSpan& span, uint32_t index) {
  return loadFrom(span, index);
}

__device__ __noinline__ inline void storeAnywhere(const PitchedSpan& span, uint32_t index,
                                                  Vector value) {
  storeTo(span, index, value);
}

__device__ inline bool isInFirstRow(const PitchedSpan& span, uint32_t index) {
  return index < min(span.alignedVectors, span.rowVectors);
}

// These two do what `loadFrom` and `storeTo` do, but inline only the usual case.

__device__ __forceinline__ Vector loadPart(const PitchedSpan& span, uint32_t index) {
  if (!isInFirstRow(span, index)) [[unlikely]] {
    return loadAnywhere(span, index);
  }
  return loadNowIf(true, reinterpret_cast<const Vector*>(span.data) + index);
}

__device__ __forceinline__ void storePart(const PitchedSpan& span, uint32_t index, Vector value) {
  const bool isNear = isInFirstRow(span, index);
  storeNowIf(isNear, reinterpret_cast<Vector*>(span.data) + index, value);
  if (!isNear) [[unlikely]] {
    storeAnywhere(span, index, value);
  }
}

template <class T>
struct MoveReducer {
  using Element = T;

  __device__ Vector prefetch(uint32_t /*index*/) const { return {}; }

  template <int kCapacity>
  __device__ __forceinline__ Vector reduce(const Vector (&values)[kCapacity], int sources,
                                           Vector /*prefetched*/, uint32_t /*index*/) const {
    return reduceVectors<T>(values, sources, {reduction.dtype, reduction.op, {}}, 0);
  }

  const Reduction& reduction;
};

// A vector of the part for a rank, or from it.
struct Item {
  int rank;
  uint32_t index;
};

// A thread takes one rank's vector, which halves a move's time at W = 8. A warp has one rank.
struct Items {
  static Items of(const MoveTask& task, int parts) {
    const auto each = roundUp<uint32_t>(std::max(task.longest, 1U), kWarp);
    return {each, each * parts, divideUp(uint64_t{1} << 40, uint64_t{each})};
  }

  __device__ Item at(const Group& group, uint32_t number) const {
    const auto peerIndex = static_cast<uint32_t>(number * inverse >> 40);
    return {group.peerAt(static_cast<int>(peerIndex)), number - (peerIndex * inPart)};
  }

  uint32_t inPart;
  uint32_t count;
  /// Multiplying by this divides any pushed item by `inPart`. Dividing would delay the first load.
  uint64_t inverse;
};

__device__ __forceinline__ Vector loadToSend(const Group& group, const MoveTask& task, Item item) {
  return loadPart(item.rank == group.rank ? task.own : task.sent[item.rank], item.index);
}

template <class T, int kCapacity>
class Pusher {
 public:
  __device__ Pusher(Step& step, const Group& group, const MoveTask& task)
      : step_(step), group_(group), task_(task) {}

  __device__ __forceinline__ void send(Item item, Vector value) const {
    const bool stays = item.rank == group_.rank;
    const Vector pushed = neverEmpty(value);
    const bool goes = !stays && item.index < task_.sent[item.rank].vectors();
    std::byte* heap = group_.heapOf(item.rank);
    slots_.send(goes, heap, slot(group_.rank, item.index), pushed);
    if constexpr (!kReduces<T>) {
      slots_.send(goes && isAmbiguous(pushed), heap, slot(kCapacity + group_.rank, item.index),
                  {value.low >> 63, value.high >> 63});
      if (stays) {
        storePart(task_.kept, item.index, value);
      }
    }
  }

  __device__ __forceinline__ void reduce(uint32_t index) const {
    Batch<1> sum{{index}, {neverEmpty(loadPart(task_.own, index))}};
    reducePushed<kCapacity>(step_, task_.kept.vectors(), MoveReducer<T>{task_.reduction}, sum,
                            [&](int /*k*/, int sender) { return slots_.own(slot(sender, index)); });
    // Beyond the end of this rank's part, a thread has heard from no peer.
    if (index < task_.kept.vectors()) {
      pdlLaunchDependents();
    }
    storePart(task_.kept, index, sum.value[0]);
  }

  __device__ __forceinline__ void receive(Item item) const {
    const PitchedSpan& part = task_.received[item.rank];
    if (item.index >= part.vectors()) {
      return;
    }
    step_.stall(Point::kRead);
    Vector value = slots_.receive(item.rank, slot(item.rank, item.index));
    pdlLaunchDependents();
    if (isAmbiguous(value)) [[unlikely]] {
      const Vector tops = slots_.receive(item.rank, slot(kCapacity + item.rank, item.index));
      value.low |= tops.low << 63;
      value.high |= tops.high << 63;
    }
    storePart(part, item.index, value);
  }

 private:
  static constexpr uint32_t kSlotVectors = HeapMap::sliceSlotBytes(kCapacity) / kVectorBytes;

  __device__ static uint32_t slot(uint32_t number, uint32_t index) {
    return (number * kSlotVectors) + index;
  }

  Step& step_;
  PushSlots<kCapacity> slots_{step_};
  const Group& group_;
  const MoveTask& task_;
};

}  // namespace car
