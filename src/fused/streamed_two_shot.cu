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

#include <algorithm>
#include <cmath>

#include "compute/frame.cuh"
#include "exchange/step.cuh"
#include "fused/instances.cuh"

namespace car {
namespace {

template <class Block>
class Coded {
  using Frames = CodedFrames<Block, kMaxThreads / kWarp>;

 public:
  static constexpr int kVectors = Frames::kVectors;
  using Parcel = typename Frames::Parcel;

  static uint32_t frames(const FusedTask& task) {
    return divideUp<uint32_t>(task.bytes, kFrameElements * elementBytes(task.reduction.dtype));
  }

  __device__ static Parcel send(const FusedTask& task, uint32_t frame) {
    return Frames::encode({task.input, task.bytes}, task.reduction.dtype, frame);
  }

  __device__ static void deliver(const Parcel& parcel, const FusedTask& task, uint32_t frame) {
    Frames::decode(parcel, {task.output, task.bytes}, task.reduction.dtype, task.reduction.bias,
                   frame);
  }

  __device__ void combine(const Parcel& parcel, const FusedTask& /*task*/, bool /*first*/) {
    sum_.plus(parcel);
  }

  __device__ Parcel finish(const FusedTask& task, int sources, uint32_t /*frame*/) {
    return sum_.finish(task.reduction.op, sources);
  }

 private:
  typename Frames::template Sum<float> sum_;
};

// Without a codec.
template <class T>
class Plain {
  static constexpr int kEach = 4;

 public:
  static constexpr int kVectors = kEach * kWarp;
  using Parcel = Run<Vector, kEach>;

  static uint32_t frames(const FusedTask& task) {
    return divideUp<uint32_t>(task.bytes, kVectors * kVectorBytes);
  }

  __device__ static Parcel send(const FusedTask& task, uint32_t frame) {
    const LocalSpan input(task.input, task.bytes);
    return input.loadRun<kEach>((frame * kVectors) + laneInWarp(), kWarp);
  }

  __device__ static void deliver(const Parcel& parcel, const FusedTask& task, uint32_t frame) {
    const LocalSpan output(task.output, task.bytes);
    forEachVector<kVectors>([&](int k, uint32_t inFrame, bool /*exists*/) {
      if (const uint32_t i = (frame * kVectors) + inFrame; i < output.vectors()) {
        output.store(i, parcel[k]);
      }
    });
  }

  __device__ void combine(const Parcel& parcel, const FusedTask& task, bool first) {
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (first) {
        partials_[k] = Partial<T>(parcel[k]);
      } else {
        partials_[k].combine(parcel[k], task.reduction.op);
      }
    }
  }

  __device__ Parcel finish(const FusedTask& task, int sources, uint32_t frame) {
    Parcel parcel;
    forEachVector<kVectors>([&](int k, uint32_t inFrame, bool /*exists*/) {
      parcel[k] = partials_[k].finish(task.reduction, sources, (frame * kVectors) + inFrame);
    });
    return parcel;
  }

 private:
  Run<Partial<T>, kEach> partials_{};
};

// In frames.
struct Cuts {
  uint32_t message;
  uint32_t slice;
  uint32_t part;
};

// The three phases of the frames at one place in all slices. `Wire` is Coded or Plain.
template <class Wire>
class Phases {
 public:
  __device__ Phases(const Group& group, const FusedTask& task, const Cuts& cuts)
      : group_(group), task_(task), cuts_(cuts) {}

  __device__ void send(uint32_t place) const {
    for (int turn = 0; turn < group_.worldSize; ++turn) {
      if (const int owner = ownerAt(turn); exists(owner, place)) {
        store(staged(group_.rank, owner, place), Wire::send(task_, frameAt(owner, place)));
      }
    }
  }

  __device__ void reduce(uint32_t place) const {
    const int own = group_.rank;
    if (!exists(own, place)) {
      return;
    }
    Wire wire;
    for (int rank = 0; rank < group_.worldSize; rank += 2) {
      const bool pair = rank + 1 < group_.worldSize;
      const Parcel first = load(true, staged(rank, own, place));
      const Parcel second = load(pair, staged(rank + 1, own, place));
      wire.combine(first, task_, rank == 0);
      if (pair) {
        wire.combine(second, task_, false);
      }
    }
    const Parcel result = wire.finish(task_, group_.worldSize, frameAt(own, place));
    store(at(group_.heaps[own] + HeapMap::kResult, place), result);
    store(reduced(own, place), result);
  }

  __device__ void deliver(uint32_t place) const {
    const auto fetch = [&](int turn) {
      const int owner = ownerAt(smaller(turn, group_.worldSize - 1));
      return load(turn < group_.worldSize && exists(owner, place), reduced(owner, place));
    };
    Parcel next = fetch(0);
    for (int turn = 0; turn < group_.worldSize; ++turn) {
      const Parcel parcel = next;
      next = fetch(turn + 1);
      if (const int owner = ownerAt(turn); exists(owner, place)) {
        Wire::deliver(parcel, task_, frameAt(owner, place));
      }
    }
  }

 private:
  using Parcel = typename Wire::Parcel;

  // In a heap, frames start on cache lines.
  static constexpr uint32_t kStride = roundUp(Wire::kVectors, 8);

  // Ranks start at different owners, and end with themselves.
  __device__ int ownerAt(int turn) const {
    const int next = group_.rank + 1 + turn;
    return next < group_.worldSize ? next : next - group_.worldSize;
  }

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
  const FusedTask& task_;
  const Cuts& cuts_;
};

template <class Wire>
__global__ __launch_bounds__(kMaxThreads,
                             1) void streamedTwoShotKernel(const __grid_constant__ Group group,
                                                           const __grid_constant__ FusedTask task,
                                                           const __grid_constant__ Cuts cuts) {
  const Phases<Wire> phases(group, task, cuts);
  const uint32_t parts = divideUp(cuts.slice, cuts.part);
  const uint32_t warp = threadIdx.x / kWarp;
  // A part before the first wraps around, and so is one beyond the last.
  const auto forEachPlace = [&](uint32_t part, const auto& phase) {
    const uint32_t end = warp > 0 && part < parts ? min((part + 1) * cuts.part, cuts.slice) : 0;
    for (uint32_t place = (part * cuts.part) + ((warp - 1) * gridDim.x) + blockIdx.x; place < end;
         place += (blockDim.x / kWarp - 1) * gridDim.x) {
      phase(place);
    }
  };
  const int peer = static_cast<int>(threadIdx.x);

  awaitEarlierKernels();
  Step step(group);
  if (step.syncBlock() && step.isPeer(peer)) {
    const Signature ours = step.signedWithRefusals(task.signature);
    if (blockIdx.x == 0) {
      step.sendHeader(peer, ours);
    }
    step.receiveHeader(peer, ours);
  }
  for (uint32_t round = 0; round < parts + 2; ++round) {
    if (step.ok()) {
      forEachPlace(round, [&](uint32_t place) { phases.send(place); });
    }
    if (round > 0 && step.isPeer(peer)) {
      step.awaitRounds(peer, round);
    }
    if (round > 0 && !step.syncBlock()) {
      break;
    }
    forEachPlace(round - 1, [&](uint32_t place) { phases.reduce(place); });
    __syncthreads();
    if (round <= parts && step.isPeer(peer)) {
      step.announceRounds(peer, round + 1);
    }
    forEachPlace(round - 2, [&](uint32_t place) { phases.deliver(place); });
  }
  step.finish({task.output, task.bytes}, task.reduction.dtype);
}

// More parts overlap more of the reads with writes, and each costs a fence and a flag. The best
// count grows as the square root of the size. Between GPUs, where each reads the other, both
// directions are busy with one.
Cuts cutsOf(const Group& group, uint32_t frames, size_t frameBytes) {
  constexpr double kBytesForOnePart = 64 * kKiB;
  const uint32_t slice = larger(divideUp<uint32_t>(frames, group.worldSize), 1U);
  const auto bytes = static_cast<double>(group.heapsOnHost ? frames * frameBytes : 0);
  const auto parts = static_cast<uint32_t>(std::lround(std::sqrt(bytes / kBytesForOnePart)));
  return {frames, slice, divideUp(slice, larger(parts, 1U))};
}

// A part's frames are spread over all blocks, and evenly over each block's warps.
Launch launchFor(const Group& group, const Cuts& cuts, Stream stream) {
  constexpr uint32_t kBlocksOnHost = 32;
  constexpr uint32_t kMaxWorkers = (kMaxThreads / kWarp) - 1;
  const uint32_t blocks =
      std::min({cuts.part, group.maxBlocks, group.heapsOnHost ? kBlocksOnHost : kMaxBlocks});
  const uint32_t frames = divideUp(cuts.part, blocks);
  const uint32_t workers = divideUp(frames, divideUp(frames, kMaxWorkers));
  return {blocks, larger<uint32_t>((1 + workers) * kWarp, kMinThreads), stream,
          group.dependentLaunch};
}

template <class Visitor>
void visitWire(Codec codec, DType dtype, const Visitor& visitor) {
  if (codec == Codec::kNone) {
    visit(dtype, [&]<class T>(T /*type*/) { visitor(std::type_identity<Plain<T>>{}); });
  } else {
    visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
      visitor(std::type_identity<Coded<Block>>{});
    });
  }
}

}  // namespace

void streamedTwoShot(const Group& group, const FusedTask& task, Codec codec, Stream stream) {
  visitWire(codec, task.reduction.dtype, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    const Cuts cuts = cutsOf(group, Wire::frames(task), Wire::kVectors * kVectorBytes);
    launch(streamedTwoShotKernel<Wire>, launchFor(group, cuts, stream), group, task, cuts);
  });
}

void loadStreamedTwoShot() {
  const auto load = []<class Wire>(std::type_identity<Wire> /*type*/) {
    preload(streamedTwoShotKernel<Wire>);
  };
  for (const DType dtype : kDTypes) {
    visitWire(Codec::kNone, dtype, load);
  }
  for (const Codec codec : kCodecs) {
    visitWire(codec, DType::kFloat32, load);
  }
}

}  // namespace car
