// What the pulling kernels share.
#pragma once

#include <algorithm>

#include "exchange/sources.cuh"
#include "fused/instances.cuh"

namespace car {

using PullKernel = void (*)(Group, FusedTask, Offer);

/// Threads keep this many vectors in flight, which hides the link's latency.
inline constexpr int kLoadsInFlight = 8;

inline Launch pullLaunch(const Group& group, uint32_t vectors, Stream stream) {
  return {std::clamp<uint32_t>(divideUp<uint32_t>(vectors, kMaxThreads), 1, group.maxBlocks),
          kMaxThreads, stream, group.dependentLaunch};
}

/// Calls `emit(index, result)` for this thread's share of the vectors in [begin, end).
template <class T, int kCapacity, class Emit>
__device__ __forceinline__ void reduceSources(const Sources& sources, int worldSize,
                                              const Reduction& reduction, uint32_t begin,
                                              uint32_t end, const Emit& emit) {
  constexpr int kBatch = kLoadsInFlight / kCapacity;
  const uint32_t stride = threadsInGrid();
  for (uint32_t i = begin + threadInGrid(); i < end; i += kBatch * stride) {
    Vector values[kBatch][kCapacity];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (int rank = 0; rank < kCapacity; ++rank) {
        const bool wanted = rank < worldSize && i + (k * stride) < end;
        values[k][rank] = loadRelaxedOr(wanted, sources[rank] + i + (k * stride), neutral<T>());
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (const uint32_t index = i + (k * stride); index < end) {
        emit(index, reduceVectors<T>(values[k], worldSize, reduction, index));
      }
    }
  }
}

}  // namespace car
