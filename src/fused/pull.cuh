// What the pulling kernels share.
#pragma once

#include "exchange/sources.cuh"
#include "fused/epilogue.cuh"

namespace car {

/// Threads keep this many vectors in flight, which hides the link's latency.
inline constexpr int kLoadsInFlight = 8;

/// How many ranks read each vector of an input.
enum class Readers : bool { kOne, kAll };

/// Reduces and keeps this thread's share of a slice. `publish(place, result)` sees each first.
template <int kCapacity, Readers kReaders, class Epilogue, class Publish>
__device__ __forceinline__ void reduceSources(const Sources& sources, const Group& group,
                                              const Epilogue& epilogue, Slice slice,
                                              const Publish& publish) {
  constexpr int kBatch = kLoadsInFlight / kCapacity;
  constexpr Vector kNeutral = neutral<typename Epilogue::Element>();
#pragma unroll 1
  for (Walk walk = epilogue.walk(); walk.lead < slice.count; walk = walk.after(kBatch)) {
    Vector values[kBatch][kCapacity];
    Vector fetched[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const bool exists = walk.at(k) < slice.count;
      const uint32_t i = slice.begin + walk.at(k);
      fetched[k] = epilogue.fetch(exists ? i : kNowhere);
#pragma unroll
      for (int rank = 0; rank < kCapacity; ++rank) {
        const bool wanted = exists && hasRank<kCapacity>(group, rank);
        values[k][rank] = kReaders == Readers::kOne
                              ? loadOnceOr(wanted, sources[rank] + i, kNeutral)
                              : loadRelaxedOr(wanted, sources[rank] + i, kNeutral);
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (const uint32_t place = walk.at(k); place < slice.count) {
        const uint32_t i = slice.begin + place;
        const Vector result = epilogue.settle(values[k], group.worldSize, fetched[k], i);
        publish(place, result);
        epilogue.keep(i, result);
      }
    }
  }
}

}  // namespace car
