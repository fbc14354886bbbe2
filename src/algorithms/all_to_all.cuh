// An all-to-all whose sizes only the GPUs need to know. A warp moves a frame at a time, from a
// PartSource to a PartEpilogue, in the rounds of device/rounds.cuh. Each header says how many
// frames its sender has for the receiver. What a rank has for itself stays in the warp's registers.
#pragma once

#include "algorithms/frame_partition.cuh"
#include "algorithms/wires.cuh"
#include "device/rounds.cuh"

namespace car {

/// The whole warp calls these, for one frame of the part that goes to a rank or comes from it.
template <class S, class Wire>
concept PartSource = requires(S& source, int rank, uint32_t frame) {
  // Hints at the frame that the warp will load next, which may lie beyond the part's end.
  source.prefetch(rank, frame);
  { source.load(rank, frame) } -> std::same_as<typename Wire::Fragment>;
};

/// An epilogue must drop what a sender has beyond the room for its part.
template <class E, class Wire>
concept PartEpilogue = requires(E& epilogue, const typename Wire::Fragment& fragment, int rank,
                                uint32_t frame) { epilogue.store(fragment, rank, frame); };

struct FrameCount {
  __device__ uint64_t toBits() const { return frames; }
  __device__ static FrameCount fromBits(uint64_t bits) { return {static_cast<uint32_t>(bits)}; }

  uint32_t frames;
};

/// All ranks must pass the same `longest`, which is the most frames that any part can have. The
/// partition's slices are then the ranks' parts, and its `part` is a round's chunk of each.
template <class Wire>
FramePartition allToAllPartition(const Group& group, uint32_t longest,
                                 uint32_t maxWarps = kMaxWarps) {
  constexpr uint32_t kFramesInHalf =
      kChunkBytes / 2 / (Wire::Carrier::Place::kStride * kVectorBytes);
  const uint32_t slice = std::max(longest, 1U);
  const auto parts = divideUp<uint32_t>(slice, kFramesInHalf / group.worldSize);
  const uint32_t part = divideUp(slice, parts);
  const uint32_t blocks = FramePartition::blocksFor(group, part);
  const uint32_t warps =
      std::clamp<uint32_t>(divideUp(part, blocks) * group.worldSize, kMinThreads / kWarp, maxWarps);
  return {slice, slice, part, parts, blocks, warps, 0};
}

/// Thread r passes the number of `frames` for rank r. This opens with a __syncthreads, and ends
/// with one. A closing barrier must follow.
template <class Wire, PartSource<Wire> S, PartEpilogue<Wire> E>
__device__ __forceinline__ void allToAllRounds(Step& step, const Signature& signature,
                                               const FramePartition& partition, uint32_t frames,
                                               S& source, E& epilogue) {
  using Carrier = typename Wire::Carrier;
  __shared__ uint32_t sent[kMaxPeers];
  __shared__ uint32_t received[kMaxPeers];
  const Group& group = step.group();
  const bool hasRank = step.thread() < group.worldSize;
  const auto placeOf = [&](int sender, int receiver, uint32_t round, uint32_t frame) {
    const uint32_t slot = ((round % 2) * group.worldSize) + receiver;
    return Carrier::Place::inHeap(group.heapOf(sender), HeapMap::kStaging,
                                  (slot * partition.part) + frame - (round * partition.part));
  };
  const auto stage = [&](uint32_t round) {
#pragma unroll 1
    for (Jobs jobs(partition, round, group.worldSize); jobs.any(); jobs = jobs.rest()) {
      if (const Jobs next = jobs.rest(); next.any()) {
        source.prefetch(group.peerAt(next.peerIndex()), next.place());
      }
      if (const int to = group.peerAt(jobs.peerIndex()); jobs.place() < sent[to]) {
        const typename Wire::Fragment fragment = source.load(to, jobs.place());
        if (to == group.rank) {
          epilogue.store(fragment, to, jobs.place());
        } else {
          Carrier::store(placeOf(group.rank, to, round, jobs.place()), fragment);
        }
      }
    }
  };
  const auto read = [&](uint32_t round) {
    const auto exists = [&](const Jobs& jobs) {
      return jobs.any() && jobs.place() < received[group.peerAt(jobs.peerIndex())];
    };
    const auto fetch = [&](const Jobs& jobs) {
      return Carrier::fetch(
          exists(jobs), placeOf(group.peerAt(jobs.peerIndex()), group.rank, round, jobs.place()));
    };
    Jobs jobs(partition, round, group.worldSize - 1);
#pragma unroll 1
    for (auto next = fetch(jobs); jobs.any(); jobs = jobs.rest()) {
      const auto fetched = next;
      next = fetch(jobs.rest());
      if (exists(jobs)) {
        epilogue.store(Carrier::unpack(fetched), group.peerAt(jobs.peerIndex()), jobs.place());
      }
    }
  };
  const HeaderExchange<FrameCount> headers(step, signature);
  const auto open = [&](uint32_t& rounds) {
    if (const uint32_t theirs = headers.receive().frames; hasRank) {
      received[step.thread()] = theirs;
      rounds = divideUp(max(max(frames, theirs), 1U), partition.part);
    }
  };
  if (hasRank) {
    sent[step.thread()] = frames;
  }
  step.sync();
  headers.send({frames});
  moveInRounds(step, hasRank ? 1 : 0, stage, open, read);
}

}  // namespace car
