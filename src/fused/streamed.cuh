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
// Warp 0 does nothing but signal, so that the others work while it waits for its fence.
//
// What a rank sends to itself goes through a buffer of its own, and never over the link. Peers
// never read the input, and they have read the staging area by the time of their last flag.
//
// A kernel gives the two ends of this: a class with `reduction()`, `send(frame)`, which returns a
// parcel, and `deliver(parcel, frame)`. If it `scatters()`, phase 2 ends with `keep(sum, frame)`,
// and there is no phase 3.
#pragma once

#include <algorithm>
#include <cmath>

#include "exchange/step.cuh"
#include "fused/wires.cuh"

namespace car {

/// In frames.
struct Cuts {
  /// More parts overlap more of the reads with writes, and each costs a fence and a flag. The best
  /// count grows as the square root of the size. Between GPUs, where each reads the other, both
  /// directions are busy with one.
  template <class Wire>
  static Cuts of(const Group& group, uint32_t frames) {
    constexpr double kBytesForOnePart = 64 * kKiB;
    const uint32_t slice = larger(divideUp<uint32_t>(frames, group.worldSize), 1U);
    const auto bytes =
        static_cast<double>(group.heapsOnHost ? frames * kVectorBytes * Wire::kVectors : 0);
    const auto parts = static_cast<uint32_t>(std::lround(std::sqrt(bytes / kBytesForOnePart)));
    return {frames, slice, divideUp(slice, larger(parts, 1U))};
  }

  uint32_t message;
  uint32_t slice;
  uint32_t part;
};

inline constexpr uint32_t kMaxWorkers = (kMaxThreads / kWarp) - 1;

/// A part's frames are spread over all blocks, and evenly over each block's warps.
inline Launch streamedLaunch(const Group& group, const Cuts& cuts, Stream stream,
                             uint32_t maxWorkers = kMaxWorkers) {
  constexpr uint32_t kBlocksOnHost = 32;
  const uint32_t blocks =
      std::min({cuts.part, group.maxBlocks, group.heapsOnHost ? kBlocksOnHost : kMaxBlocks});
  const uint32_t frames = divideUp(cuts.part, blocks);
  const uint32_t workers = divideUp(frames, divideUp(frames, maxWorkers));
  return {blocks, larger<uint32_t>((1 + workers) * kWarp, kMinThreads), stream,
          group.dependentLaunch};
}

/// The three phases of the frames at one place in all slices. `Wire` is Coded or Plain.
template <class Wire, class Ends>
class Phases {
 public:
  __device__ Phases(const Group& group, const Cuts& cuts, Ends& ends)
      : group_(group), cuts_(cuts), ends_(ends) {}

  __device__ __forceinline__ void send(uint32_t place) const {
#pragma unroll 1
    for (int turn = 0; turn < group_.worldSize; ++turn) {
      if (const int owner = group_.peerAt(turn); exists(owner, place)) {
        store(staged(group_.rank, owner, place), ends_.send(frameAt(owner, place)));
      }
    }
  }

  __device__ __forceinline__ void reduce(uint32_t place) const {
    const int own = group_.rank;
    if (!exists(own, place)) {
      return;
    }
    Wire wire;
    for (int rank = 0; rank < group_.worldSize; rank += 2) {
      const bool pair = rank + 1 < group_.worldSize;
      const Parcel first = load(true, staged(rank, own, place));
      const Parcel second = load(pair, staged(rank + 1, own, place));
      wire.combine(first, ends_.reduction(), rank == 0);
      if (pair) {
        wire.combine(second, ends_.reduction(), false);
      }
    }
    if (ends_.scatters()) {
      ends_.keep(wire, frameAt(own, place));
      return;
    }
    const Parcel result = wire.finish(ends_.reduction(), group_.worldSize, frameAt(own, place));
    store(at(group_.heaps[own] + HeapMap::kResult, place), result);
    store(reduced(own, place), result);
  }

  __device__ __forceinline__ void deliver(uint32_t place) const {
    const auto fetch = [&](int turn) {
      const int owner = group_.peerAt(smaller(turn, group_.worldSize - 1));
      return load(turn < group_.worldSize && exists(owner, place), reduced(owner, place));
    };
    Parcel next = fetch(0);
    for (int turn = 0; turn < group_.worldSize; ++turn) {
      const Parcel parcel = next;
      next = fetch(turn + 1);
      if (const int owner = group_.peerAt(turn); exists(owner, place)) {
        ends_.deliver(parcel, frameAt(owner, place));
      }
    }
  }

 private:
  using Parcel = typename Wire::Parcel;

  // In a heap, frames start on cache lines.
  static constexpr uint32_t kStride = roundUp(Wire::kVectors, 8);

  __device__ uint32_t frameAt(int owner, uint32_t place) const {
    return (owner * cuts_.slice) + place;
  }

  __device__ bool exists(int owner, uint32_t place) const {
    return frameAt(owner, place) < cuts_.message;
  }

  __device__ static Vector* at(std::byte* area, uint32_t frame) {
    return reinterpret_cast<Vector*>(area) + (frame * kStride);
  }

  __device__ Vector* staged(int sender, int owner, uint32_t place) const {
    return sender == owner ? at(group_.toSelf, place)
                           : at(group_.heaps[sender] + HeapMap::kStaging, frameAt(owner, place));
  }

  __device__ Vector* reduced(int owner, uint32_t place) const {
    return at(owner == group_.rank ? group_.toSelf : group_.heaps[owner] + HeapMap::kResult, place);
  }

  __device__ static Parcel load(bool wanted, const Vector* frame) {
    Parcel parcel;
    forEachVector<Wire::kVectors>([&](int k, uint32_t i, bool exists) {
      parcel[k] = loadRelaxedOr(wanted && exists, frame + i, {});
    });
    return parcel;
  }

  __device__ static void store(Vector* frame, const Parcel& parcel) {
    forEachVector<Wire::kVectors>(
        [&](int k, uint32_t i, bool exists) { storeRelaxedIf(exists, frame + i, parcel[k]); });
  }

  const Group& group_;
  const Cuts& cuts_;
  Ends& ends_;
};

/// All of a step but its `finish`. It opens with a __syncthreads, and one follows the last `send`.
template <class Wire, class Ends>
__device__ __forceinline__ void streamRounds(Step& step, const Group& group,
                                             const Signature& signature, const Cuts& cuts,
                                             Ends& ends) {
  const Phases<Wire, Ends> phases(group, cuts, ends);
  const uint32_t parts = divideUp(cuts.slice, cuts.part);
  const uint32_t warp = threadIdx.x / kWarp;
  // A part before the first wraps around, and so is one beyond the last.
  const auto forEachPlace = [&](uint32_t part, const auto& phase) {
    const uint32_t end = warp > 0 && part < parts ? min((part + 1) * cuts.part, cuts.slice) : 0;
    for (uint32_t place = (part * cuts.part) + ((warp - 1) * gridDim.x) + blockIdx.x; place < end;
         place += ((blockDim.x / kWarp) - 1) * gridDim.x) {
      phase(place);
    }
  };
  const int peer = static_cast<int>(threadIdx.x);

  step.syncBlock();
  step.compareHeaders(signature);
  for (uint32_t round = 0; round < parts + 2; ++round) {
    step.stall(Point::kSend);
    if (step.ok()) {
      forEachPlace(round, [&](uint32_t place) { phases.send(place); });
    }
    if (round > 0 && step.isPeer(peer)) {
      step.awaitRounds(peer, round);
    }
    if (round > 0 && !step.syncBlock()) {
      break;
    }
    step.stall(Point::kRead);
    forEachPlace(round - 1, [&](uint32_t place) { phases.reduce(place); });
    __syncthreads();
    if (round <= parts && step.isPeer(peer)) {
      step.announceRounds(peer, round + 1);
    }
    if (!ends.scatters()) {
      step.stall(Point::kGather);
      forEachPlace(round - 2, [&](uint32_t place) { phases.deliver(place); });
    }
  }
}

}  // namespace car
