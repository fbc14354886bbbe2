// How the two-shot kernels cut a message: rank r reduces slice r.
#pragma once

#include "algorithms/concepts.cuh"

namespace car {

inline void cutIntoSlices(FusedTask& task, const Group& group, uint32_t longest) {
  const auto sliceOf = [&](int rank) {
    const uint32_t begin = std::min(rank * longest, task.vectors());
    return Slice{begin, std::min(longest, task.vectors() - begin)};
  };
  task.longest = longest;
  task.own = sliceOf(group.rank);
  for (int peerIndex = 0; peerIndex + 1 < group.worldSize; ++peerIndex) {
    task.foreign[peerIndex] = sliceOf(group.peerAt(peerIndex));
  }
}

/// Cuts the message into even slices that start on cache lines.
inline void cutIntoSlices(FusedTask& task, const Group& group) {
  constexpr uint32_t kLine = 128;
  cutIntoSlices(task, group,
                divideUp<uint32_t>(task.bytes, group.worldSize * kLine) * (kLine / kVectorBytes));
}

/// A vector of a peer's slice: its `place` in that slice, and its `index` in the message.
struct InSlice {
  int peerIndex;
  uint32_t place;
  uint32_t index;
  bool exists;
};

/// A thread's vectors in all peers' slices, at the next `kPlaces` places of its range.
template <int kCapacity, int kPlaces>
struct ForeignVectors {
  static constexpr int kCount = kPlaces * (kCapacity - 1);

  template <class Load>
  __device__ __forceinline__ ForeignVectors(const FusedTask& task, const ThreadRange& range,
                                            const Load& load) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const InSlice at = positionOf(task, range, n);
      batch.index[n] = at.exists ? at.index : kNowhere;
      batch.value[n] = load(at);
    }
  }

  /// Calls `body(value, its InSlice)` for each of these vectors.
  template <class Body>
  __device__ __forceinline__ void forEach(const FusedTask& task, const ThreadRange& range,
                                          const Body& body) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      body(batch.value[n], positionOf(task, range, n));
    }
  }

  /// Appends the results at the same places of this rank's own slice.
  template <Epilogue E>
  __device__ __forceinline__ void reloadOwn(const FusedTask& task, const ThreadRange& range,
                                            const E& epilogue) {
#pragma unroll
    for (int k = 0; k < kPlaces; ++k) {
      const uint32_t index = range.at(k) < task.own.count ? task.own.begin + range.at(k) : kNowhere;
      batch.index[kCount + k] = index;
      batch.value[kCount + k] = epilogue.reload(index);
    }
  }

  __device__ static InSlice positionOf(const FusedTask& task, const ThreadRange& range, int n) {
    const int peerIndex = n % (kCapacity - 1);
    const uint32_t place = range.at(n / (kCapacity - 1));
    const Slice& slice = task.foreign[peerIndex];
    return {peerIndex, place, slice.begin + place, place < slice.count};
  }

  Batch<kCount + kPlaces> batch;
};

}  // namespace car
