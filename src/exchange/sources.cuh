// The barriers around reading the peers' data. Blocks of one number work on the same vectors on
// every rank, so a barrier joins only those.
#pragma once

#include "exchange/step.cuh"

namespace car {

__device__ inline Vector* areaOf(const Group& group, int rank, size_t offset) {
  return reinterpret_cast<Vector*>(group.heaps[rank] + offset);
}

/// Copies this thread's share of the input's vectors in [begin, end). The last is written whole.
__device__ inline void stage(const LocalSpan& input, Vector* staging, uint32_t begin,
                             uint32_t end) {
  constexpr int kBatch = 4;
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
__device__ __forceinline__ bool openSources(Step& step, const Group& group,
                                            const Signature& signature, const Offer& offer,
                                            Sources& sources) {
  const int rank = static_cast<int>(threadIdx.x);
  const Signature ours = step.signedWithRefusals(signature);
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
    if (sources[rank] >= areaOf(group, rank, HeapMap::kStaging) &&
        sources[rank] < areaOf(group, rank, HeapMap::kResult)) {
      step.awaitArrival(rank, Barrier::kOpening);
    }
  } else if (rank == group.rank) {
    sources[rank] = reinterpret_cast<const Vector*>(offer.seenAt[rank]);
  }
  const bool ok = step.syncBlock();
  step.stall(Point::kRead);
  return ok;
}

/// What a block has done before the closing barrier, as far as its peers care.
enum class Done : bool { kReads, kReadsAndWrites };

/// The closing barrier: no rank overwrites an input that a peer is still reading.
__device__ __forceinline__ bool closeSources(Step& step, Done done = Done::kReadsAndWrites) {
  const int rank = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (step.isPeer(rank)) {
    done == Done::kReads ? step.arriveAfterReads(rank) : step.arrive(rank, Barrier::kClosing);
    step.awaitArrival(rank, Barrier::kClosing);
  }
  const bool ok = step.syncBlock();
  if (step.isPeer(rank)) {
    step.failIfAborted(rank);
  }
  return ok;
}

}  // namespace car
