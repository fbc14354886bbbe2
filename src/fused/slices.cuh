// How the two-shot kernels cut a message: rank r owns slice r.
#pragma once

#include "fused/epilogue.cuh"

namespace car {

inline void cutIntoSlices(FusedTask& task, const Group& group, uint32_t longest) {
  const auto end = divideUp<uint32_t>(task.bytes, kVectorBytes);
  const auto sliceOf = [&](int rank) {
    const uint32_t begin = std::min(rank * longest, end);
    return Slice{begin, std::min(longest, end - begin)};
  };
  task.longest = longest;
  task.own = sliceOf(group.rank);
  for (int turn = 0; turn + 1 < group.worldSize; ++turn) {
    task.foreign[turn] = sliceOf(group.peerAt(turn));
  }
}

/// Into slices that start on cache lines.
inline void cutIntoSlices(FusedTask& task, const Group& group) {
  constexpr uint32_t kLine = 128;
  cutIntoSlices(task, group,
                divideUp<uint32_t>(task.bytes, group.worldSize * kLine) * (kLine / kVectorBytes));
}

/// A place in the slice of the peer whose turn it is, and its index in the message.
struct Spot {
  int turn;
  uint32_t place;
  uint32_t index;
  bool exists;
};

/// A thread's vectors in the peers' slices, at the next `kPlaces` places of a walk through each.
template <int kCapacity, int kPlaces>
struct ForeignVectors {
  static constexpr int kCount = kPlaces * (kCapacity - 1);

  template <class Load>
  __device__ __forceinline__ static ForeignVectors of(const FusedTask& task, const Walk& walk,
                                                      const Load& load) {
    ForeignVectors made;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Spot spot = spotOf(task, walk, n);
      made.placed.index[n] = spot.exists ? spot.index : kNowhere;
      made.placed.value[n] = load(spot);
    }
    return made;
  }

  /// Calls `body(value, its spot)`.
  template <class Body>
  __device__ __forceinline__ void forEach(const FusedTask& task, const Walk& walk,
                                          const Body& body) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      body(placed.value[n], spotOf(task, walk, n));
    }
  }

  /// Adds the results at the same places of this rank's own slice.
  template <class Epilogue>
  __device__ __forceinline__ void recallOwn(const FusedTask& task, const Walk& walk,
                                            const Epilogue& epilogue) {
#pragma unroll
    for (int k = 0; k < kPlaces; ++k) {
      const uint32_t index = walk.at(k) < task.own.count ? task.own.begin + walk.at(k) : kNowhere;
      placed.index[kCount + k] = index;
      placed.value[kCount + k] = epilogue.recall(index);
    }
  }

  __device__ static Spot spotOf(const FusedTask& task, const Walk& walk, int n) {
    const int turn = n % (kCapacity - 1);
    const uint32_t place = walk.at(n / (kCapacity - 1));
    return {turn, place, task.foreign[turn].begin + place, place < task.foreign[turn].count};
  }

  /// Those of this rank's own slice come last.
  Placed<kCount + kPlaces> placed;
};

}  // namespace car
