// What the pulling kernels share. Blocks of one number work on the same vectors on every rank, so a
// barrier joins only those.
#pragma once

#include <algorithm>

#include "exchange/step.cuh"
#include "fused/instances.cuh"

namespace car {

using PullKernel = void (*)(Group, FusedTask, Offer);

/// Threads keep this many vectors in flight, which hides the link's latency.
inline constexpr int kLoadsInFlight = 8;

inline Launch pullLaunch(const Group& group, uint32_t vectors, Stream stream) {
  return {std::clamp<uint32_t>(divideUp<uint32_t>(vectors, kMaxThreads), 1, group.maxBlocks),
          kMaxThreads, stream, group.dependentLaunch};
}

__device__ inline Vector* areaOf(const Group& group, int rank, size_t offset) {
  return reinterpret_cast<Vector*>(group.heaps[rank] + offset);
}

/// Copies this thread's share of the input's vectors in [begin, end) to the staging area.
__device__ inline void stage(const Group& group, const FusedTask& task, uint32_t begin,
                             uint32_t end) {
  constexpr int kBatch = 4;
  const LocalSpan input(task.input, task.bytes);
  Vector* staging = areaOf(group, group.rank, HeapMap::kStaging);
  const uint32_t stride = threadsInGrid();
  for (uint32_t i = begin + threadInGrid(); i < end; i += kBatch * stride) {
    Vector values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      values[k] = i + (k * stride) < end ? input.load(i + (k * stride)) : Vector{};
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (i + (k * stride) < end) {
        staging[i + (k * stride)] = values[k];
      }
    }
  }
}

/// Each rank's input, in shared memory.
using Sources = const Vector* [kMaxPeers];

/// The opening barrier: no rank reads an input before it is complete, or from a peer that is making
/// another call. For an input that is read in place, the header says both. A staged one is complete
/// block by block, which takes the flags too.
__device__ __forceinline__ bool openSources(Step& step, const Group& group, const FusedTask& task,
                                            const Offer& offer, Sources& sources) {
  const int rank = static_cast<int>(threadIdx.x);
  const Signature ours = step.signedWithRefusals(task.signature);
  if (blockIdx.x == 0 && step.isPeer(rank)) {
    step.sendHeader(rank, ours, offer.seenAt[rank]);
  }
  if (offer.staged) {
    __syncthreads();
  }
  if (step.isPeer(rank)) {
    if (offer.staged) {
      step.arrive(rank, Barrier::kOpening);
    }
    sources[rank] = step.receiveHeader(rank, ours);
    if (sources[rank] == areaOf(group, rank, HeapMap::kStaging)) {
      step.awaitArrival(rank, Barrier::kOpening);
    }
  } else if (rank == group.rank) {
    sources[rank] = reinterpret_cast<const Vector*>(offer.seenAt[rank]);
  }
  return step.syncBlock();
}

/// The closing barrier: no rank overwrites an input that a peer is still reading.
__device__ __forceinline__ bool closeSources(Step& step) {
  const int rank = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (step.isPeer(rank)) {
    step.arrive(rank, Barrier::kClosing);
    step.awaitArrival(rank, Barrier::kClosing);
  }
  const bool ok = step.syncBlock();
  if (step.isPeer(rank)) {
    step.failIfAborted(rank);
  }
  return ok;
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
