// The barriers around reading the peers' data. Blocks of one number work on the same vectors on
// every rank, so a barrier joins only those.
#pragma once

#include "exchange/step.cuh"

namespace car {

__device__ inline Vector* areaIn(std::byte* heap, size_t offset) {
  return reinterpret_cast<Vector*>(heap + offset);
}

/// Copies this thread's share of the vectors in [begin, end), which `loadIf(wanted, index)` gives.
template <class LoadIf>
__device__ __forceinline__ void stage(const LoadIf& loadIf, Vector* staging, uint32_t begin,
                                      uint32_t end) {
  constexpr int kBatch = 4;
  const uint32_t stride = threadsInGrid();
#pragma unroll 1
  for (uint32_t i = begin + threadInGrid(); i < end; i += kBatch * stride) {
    Vector values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      values[k] = loadIf(i + (k * stride) < end, i + (k * stride));
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (i + (k * stride) < end) {
        staging[i + (k * stride)] = values[k];
      }
    }
  }
}

/// The last vector is written whole.
__device__ inline void stageSpan(const LocalSpan& input, Vector* staging, uint32_t begin,
                                 uint32_t end) {
  stage([&](bool wanted, uint32_t i) { return wanted ? input.load(i) : Vector{}; }, staging, begin,
        end);
}

/// Each rank's input, in shared memory.
using Sources = const Vector* [kMaxPeers];

/// The opening barrier: no rank reads an input before it is complete, or from a peer that is making
/// another call. The first warp has the headers, which say both of an input that is read in place.
/// The second has the flags: a staged input is complete block by block, and any flag shows that the
/// peer's block runs, so that the next kernel may be admitted.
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
  if (const int peer = rank - kWarp; step.isPeer(peer)) {
    offer.staged ? step.arrive(peer, Barrier::kOpening)
                 : step.arriveWithoutWrites(peer, Barrier::kOpening);
    step.awaitArrival(peer, Barrier::kOpening);
  } else if (step.isPeer(rank)) {
    sources[rank] = step.receiveHeader(rank, ours);
  } else if (rank == group.rank) {
    sources[rank] = reinterpret_cast<const Vector*>(offer.seenAt[rank]);
  }
  const bool ok = step.syncBlock();
  step.stall(Point::kRead);
  return ok;
}

/// The closing barrier: no rank overwrites an input that a peer is still reading. It also releases
/// what the block has written, and `readResults` may read that of the peers' blocks.
template <class ReadResults>
__device__ __forceinline__ void closeSources(Step& step, const ReadResults& readResults) {
  const int peer = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (step.isPeer(peer)) {
    step.arrive(peer, Barrier::kClosing);
    step.awaitArrival(peer, Barrier::kClosing);
  }
  if (step.syncBlock()) {
    // Only now, since a peer's results may come from a third rank's spoilt input.
    const uint64_t seen = step.lookForAbort(peer);
    readResults();
    step.failIfAborted(peer, seen);
  }
}

/// The same for a block that has only read, and has used what it read. `finish` must follow.
__device__ __forceinline__ void closeSources(Step& step) {
  const int peer = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (step.isPeer(peer)) {
    step.arriveWithoutWrites(peer, Barrier::kClosing);
    step.awaitArrival(peer, Barrier::kClosing);
  }
  step.failIfAborted(peer - kWarp, step.lookForAbort(peer - kWarp));
}

}  // namespace car
