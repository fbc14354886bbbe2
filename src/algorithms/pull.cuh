// The device code that the pulling allreduce kernels share.
#pragma once

#include "algorithms/grids.cuh"
#include "algorithms/sum.cuh"
#include "device/pull.cuh"

namespace car {

/// How many ranks read each vector of an input. If only one does, the L2 cache may drop it first.
enum class Readers : bool { kOne, kAll };

/// Reduces and stores this thread's vectors of a slice. `publish(place, result)` sees each first.
template <int kCapacity, Readers kReaders, int kBatch = fitted::kLoadsInFlight / kCapacity,
          Epilogue E, class Publish>
__device__ __forceinline__ void reduceInputs(const InputPointers& inputs, const Group& group,
                                             const E& epilogue, Slice slice,
                                             const Publish& publish) {
  // Where no thread has a second vector, the code for a batch would only cost time.
  if constexpr (E::kIsLean && kBatch > 1) {
    if (slice.count <= epilogue.range().stride) {
      return reduceInputs<kCapacity, kReaders, 1>(inputs, group, epilogue, slice, publish);
    }
  }
  constexpr Vector kNeutral = neutral<typename E::Element>();
#pragma unroll 1
  for (ThreadRange range = epilogue.range(); range.lead < slice.count;
       range = range.after(kBatch)) {
    Vector values[kBatch][kCapacity];
    Vector prefetched[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const bool exists = range.at(k) < slice.count;
      const uint32_t i = slice.begin + range.at(k);
      prefetched[k] = epilogue.prefetch(exists ? i : kNowhere);
#pragma unroll
      for (int rank = 0; rank < kCapacity; ++rank) {
        const bool wanted = exists && hasRank<kCapacity>(group, rank);
        values[k][rank] = kReaders == Readers::kOne
                              ? loadOnceOr(wanted, inputs[rank] + i, kNeutral)
                              : loadRelaxedOr(wanted, inputs[rank] + i, kNeutral);
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (const uint32_t place = range.at(k); place < slice.count) {
        const uint32_t i = slice.begin + place;
        const Vector result = epilogue.reduce(values[k], group.worldSize, prefetched[k], i);
        publish(place, result);
        epilogue.storeResult(i, result);
      }
    }
  }
}

/// Copies this thread's vectors of a slice to the staging area.
template <Source S>
__device__ __forceinline__ void stageSlice(const Group& group, const S& source, ThreadRange range,
                                           Slice slice) {
  stage([&](bool wanted, uint32_t i) { return source.loadIf(wanted, i); },
        areaIn(group.ownHeap, HeapMap::kStaging), range, slice.begin, slice.count);
}

}  // namespace car
