// What the pulling kernels share.
#pragma once

#include "exchange/sources.cuh"
#include "fused/epilogue.cuh"

namespace car {

/// Threads keep this many vectors in flight, which hides the link's latency.
inline constexpr int kLoadsInFlight = 8;

/// Reduces and keeps this thread's share of the vectors in [begin, end). `publish(index,
/// result)` sees each first.
template <int kCapacity, class Epilogue, class Publish>
__device__ __forceinline__ void reduceSources(const Sources& sources, int worldSize,
                                              const Epilogue& epilogue, uint32_t begin,
                                              uint32_t end, const Publish& publish) {
  constexpr int kBatch = kLoadsInFlight / kCapacity;
  for (Walk walk = epilogue.walk(0); begin + walk.lead < end; walk = walk.after(kBatch)) {
    Vector values[kBatch][kCapacity];
    Vector fetched[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const uint32_t i = begin + walk.at(k);
      fetched[k] = epilogue.fetch(i < end ? i : kNowhere);
#pragma unroll
      for (int rank = 0; rank < kCapacity; ++rank) {
        values[k][rank] = loadRelaxedOr(rank < worldSize && i < end, sources[rank] + i,
                                        neutral<typename Epilogue::Element>());
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (const uint32_t i = begin + walk.at(k); i < end) {
        const Vector result = epilogue.settle(values[k], worldSize, fetched[k], i);
        publish(i, result);
        epilogue.keep(i, result);
      }
    }
  }
}

}  // namespace car
