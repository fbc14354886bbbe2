// Pushing: a rank writes its data into slots in its peers' heaps, and polls its own slots. The data
// is its own signal, because a word that has not arrived yet is all ones.
//
// Steps alternate between two sets of slots. A rank ends a step only with every peer's header,
// which the peer sent after emptying the slots of the step before. So the next step can use them.
#pragma once

#include "device/step.cuh"

namespace car {

inline constexpr uint64_t kEmpty = ~uint64_t{0};

/// A floating word of all ones holds only NaNs, and it still does without its top bit.
__device__ inline Vector neverEmpty(Vector value) {
  return {value.low == kEmpty ? kEmpty >> 1 : value.low,
          value.high == kEmpty ? kEmpty >> 1 : value.high};
}

__device__ inline bool isEmpty(Vector value) {
  const auto halves = std::bit_cast<uint4>(value);
  return max(halves.x & halves.y, halves.z & halves.w) == ~0U;
}

/// Where a vector comes from. If it is not awaited, it equals `otherwise`, which must not be empty.
struct Arrival {
  bool awaited;
  int sender;
  Vector* slot;
  Vector otherwise;
};

/// A step's set of slots, which starts `kFirstByte` into each heap. A kernel decides which of its
/// vectors each sender uses. An `offset` adds to an `index`, and is best a constant.
template <int kCapacity, size_t kFirstByte = HeapMap::kSlots,
          size_t kSetBytes = slotSetBytes(kCapacity)>
class PushSlots {
 public:
  __device__ explicit PushSlots(ThreadStep& step) : step_(step) {}

  /// Returns the place in this rank's heap at which a vector arrives.
  __device__ Vector* own(uint32_t index) const { return in(step_.group().ownHeap, index); }

  /// Sends a vector that is not empty to a peer's `heap`, unless the step has failed.
  __device__ __forceinline__ void send(bool wanted, std::byte* heap, uint32_t index, Vector value,
                                       int offset = 0) const {
    storeRelaxedIf(wanted && step_.ok(), in(heap, index) + offset, value);
  }

  /// Sends a vector to every peer. The offset grows by `spacing` from each peer to the next.
  __device__ __forceinline__ void sendToAll(bool wanted, uint32_t index, Vector value,
                                            int offset = 0, int spacing = 0) const {
#pragma unroll
    for (int peerIndex = 0; peerIndex < kCapacity - 1; ++peerIndex) {
      send(wanted && hasRank<kCapacity>(step_.group(), peerIndex + 1),
           step_.group().peerHeaps[peerIndex], index, value, offset + (peerIndex * spacing));
    }
  }

  /// Waits for some vectors, and empties their slots again. `forEach(body)` must call
  /// `body(value, its Arrival)` for each of them. If the step fails, the values are zeros.
  template <class ForEach>
  __device__ __forceinline__ void receive(const ForEach& forEach) const {
    const auto poll = [&] {
      forEach([](Vector& value, const Arrival& from) {
        value = loadRelaxedOr(from.awaited, from.slot, from.otherwise);
      });
      bool complete = true;
      forEach([&](Vector& value, const Arrival& /*from*/) { complete &= !isEmpty(value); });
      return complete;
    };
    const auto late = [&] {
      int rank = 0;
      forEach(
          [&](Vector& value, const Arrival& from) { rank = isEmpty(value) ? from.sender : rank; });
      return rank;
    };
    if (!step_.await(poll, late)) [[unlikely]] {
      // Clearing the values spares the compiler from keeping them across `checkDeadline`.
      forEach([](Vector& value, const Arrival& /*from*/) { value = {}; });
      return;
    }
    step_.stall(Point::kEmptying);
    forEach([&](Vector& /*value*/, const Arrival& from) {
      storeRelaxedIf(from.awaited && step_.keeps(Guard::kEmptying), from.slot, {kEmpty, kEmpty});
    });
  }

  __device__ __forceinline__ Vector receive(int sender, uint32_t index) const {
    Vector value;
    receive([&](const auto& body) { body(value, {true, sender, own(index), {}}); });
    return value;
  }

 private:
  __device__ __forceinline__ Vector* in(std::byte* heap, uint32_t index) const {
    constexpr uint32_t kFirst = kFirstByte / kVectorBytes;
    constexpr uint32_t kSetVectors = kSetBytes / kVectorBytes;
    const uint32_t set = step_.keeps(Guard::kSecondSlots) ? step_.number() % 2 : 0;
    return reinterpret_cast<Vector*>(heap) + (kFirst + (set * kSetVectors) + index);
  }

  ThreadStep& step_;
};

}  // namespace car
