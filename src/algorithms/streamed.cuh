// Two-shot as a pipeline, for codecs and for heaps in host memory. A warp moves a frame at a time.
//
// A frame of slice r passes three phases:
// 1. Every rank encodes it into its staging area.
// 2. Rank r reduces all ranks' copies, and encodes the result into its result area.
// 3. Every rank decodes that into its output.
//
// In round t a block does phase 1 for its part t of every slice, phase 2 for part t - 1, and phase
// 3 for part t - 2. So it writes and reads throughout, and both directions of the link stay busy.
// One flag a round, from the peers' blocks of the same number, covers both of the later phases.
// Warp 0 does nothing but signal, so that the others work while it waits for its fence. It takes
// frames only where there is one part, and too few other warps.
//
// What a rank sends to itself goes through a buffer of its own, and never over the link. Peers
// never read the input, and they have read the staging area by the time of their last flag.
#pragma once

#include "algorithms/concepts.cuh"
#include "algorithms/frame_partition.cuh"
#include "algorithms/wires.cuh"
#include "device/barrier.cuh"
#include "device/header.cuh"

namespace car {

/// The three phases of a part, for one warp. `Wire` is a class of wires.cuh.
template <class Wire>
class Phases {
 public:
  __device__ Phases(const Group& group, const FramePartition& partition)
      : group_(group), partition_(partition) {}

  __device__ __forceinline__ void send(uint32_t part, auto& source) const {
#pragma unroll 1
    for (Jobs jobs(partition_, part, group_.worldSize); jobs.any(); jobs = jobs.rest()) {
      if (const Jobs next = jobs.rest(); next.any()) {
        source.prefetch(frameAt(group_.peerAt(next.peerIndex()), next.place()));
      }
      if (const int owner = group_.peerAt(jobs.peerIndex()); exists(owner, jobs.place())) {
        carrier_.store(staged(group_.rank, owner, jobs.place()),
                       source.load(frameAt(owner, jobs.place())));
      }
    }
  }

  __device__ __forceinline__ void reduce(uint32_t part, auto& epilogue) {
#pragma unroll 1
    for (Jobs jobs(partition_, part, 1); jobs.any(); jobs = jobs.rest()) {
      reduceAt(jobs.place(), epilogue);
    }
  }

  __device__ __forceinline__ void deliver(uint32_t part, auto& epilogue) {
    const auto fetch = [&](const Jobs& jobs) {
      const int owner = group_.peerAt(jobs.peerIndex());
      return carrier_.fetch(jobs.any() && exists(owner, jobs.place()),
                            reduced(owner, jobs.place()));
    };
    Jobs jobs(partition_, part, group_.worldSize);
    if (!jobs.any()) {
      return;
    }
#pragma unroll 1
    for (auto next = fetch(jobs); jobs.any(); jobs = jobs.rest()) {
      const auto fetched = next;
      next = fetch(jobs.rest());
      if (const int owner = group_.peerAt(jobs.peerIndex()); exists(owner, jobs.place())) {
        epilogue.storeResult(carrier_.unpack(fetched), frameAt(owner, jobs.place()));
      }
    }
  }

 private:
  using Fragment = typename Wire::Fragment;
  using Place = typename Wire::Carrier::Place;

  static_assert(Place::kStride * kVectorBytes <= Wire::kElements * Wire::kLeastElementBytes,
                "a chunk's frames must fit in the staging area");

  __device__ __forceinline__ void reduceAt(uint32_t place, auto& epilogue) {
    const int own = group_.rank;
    if (!exists(own, place)) {
      return;
    }
    Wire wire = sumFrames<Wire>(carrier_, group_.worldSize, epilogue.reduction(),
                                [&](int rank) { return staged(rank, own, place); });
    if (epilogue.scatters()) {
      epilogue.storeSum(wire, frameAt(own, place));
      return;
    }
    const Fragment result =
        wire.finish(epilogue.reduction(), group_.worldSize, frameAt(own, place));
    carrier_.store(Place::inHeap(group_.ownHeap, HeapMap::kResult, place), result);
    carrier_.store(Place::toSelf(group_, place), result);
  }

  __device__ uint32_t frameAt(int owner, uint32_t place) const {
    return (owner * partition_.slice) + place;
  }

  __device__ bool exists(int owner, uint32_t place) const {
    return frameAt(owner, place) < partition_.message;
  }

  __device__ Place staged(int sender, int owner, uint32_t place) const {
    return sender == owner
               ? Place::toSelf(group_, place)
               : Place::inHeap(group_.heapOf(sender), HeapMap::kStaging, frameAt(owner, place));
  }

  __device__ Place reduced(int owner, uint32_t place) const {
    return owner == group_.rank ? Place::toSelf(group_, place)
                                : Place::inHeap(group_.heapOf(owner), HeapMap::kResult, place);
  }

  const Group& group_;
  const FramePartition& partition_;
  typename Wire::Carrier carrier_;
};

/// Does all of a step but its `finish`. It opens with a __syncthreads, and another follows the last
/// `load`. One object may serve as both the source and the epilogue.
template <class Wire, FrameSource<Wire> S, FrameEpilogue<Wire> E>
__device__ __forceinline__ void streamRounds(Step& step, const Signature& signature,
                                             const FramePartition& partition, S& source,
                                             E& epilogue) {
  Phases<Wire> phases(step.group(), partition);
  const HeaderExchange headers(step, signature);
  step.sync();
  headers.send();
  for (uint32_t round = 0; round < partition.parts + 2; ++round) {
    step.stall(Point::kSend);
    // Only the first warp's threads can differ in `ok`, and it has frames to send in round 0 alone.
    if (step.ok()) {
      phases.send(round, source);
    }
    if (round == 0) {
      headers.receive();
    } else if (awaitRounds(step, step.thread(), round); !step.sync()) {
      break;
    }
    if (round == partition.parts) {
      pdlLaunchDependents();
    }
    step.stall(Point::kRead);
    phases.reduce(round - 1, epilogue);
    __syncthreads();
    if (round <= partition.parts) {
      announceRounds(step, step.thread(), round + 1);
    }
    if (!epilogue.scatters()) {
      step.stall(Point::kGather);
      phases.deliver(round - 2, epilogue);
    }
  }
}

}  // namespace car
