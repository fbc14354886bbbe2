// Two-shot for PCIe, where a host bridge collapses if all GPUs talk to all at once. In turn t, rank
// r writes only to rank r + 1 + t, so each GPU has one sender and one receiver. No rank reads a
// peer.
//
// 1. In turns, each rank writes slice r of its input to its own slot in rank r's staging area.
// 2. Rank r reduces its slots in rank order, and keeps the result.
// 3. After a barrier, which frees the slots, it writes the result to its slot on each peer in turn.
//
// A block begins a turn when the peer's block of the same index has delivered the turn before.

#include "algorithms/tensor_frames.cuh"
#include "device/barrier.cuh"
#include "device/header.cuh"

namespace car {
namespace {

// These are lengths in frames.
struct FrameSlices {
  uint32_t message;
  uint32_t slice;
};

template <class Wire>
class Turns {
 public:
  __device__ Turns(Step& step, const FusedTask& task, FrameSlices slices)
      : step_(step), group_(step.group()), frames_{task}, slices_(slices) {}

  // Each method returns whether the step is still good.
  __device__ __forceinline__ bool scatter() {
    for (int turn = 0; turn < group_.worldSize; ++turn) {
      step_.stall(Point::kSend);
      const int owner = group_.peerAt(turn);
      forEachFrame(owner, [&](uint32_t place, uint32_t frame) {
        carrier_.store(slot(owner, group_.rank, place), frames_.load(frame));
      });
      if (!meet(owner, senderIn(turn), kScattered)) {
        return false;
      }
    }
    return true;
  }

  __device__ __forceinline__ bool reduce() {
    step_.stall(Point::kRead);
    const int own = group_.rank;
    forEachFrame(own, [&](uint32_t place, uint32_t frame) {
      Wire sum = sumFrames<Wire>(carrier_, group_.worldSize, frames_.reduction(),
                                 [&](int sender) { return slot(own, sender, place); });
      carrier_.store(slot(own, own, place),
                     sum.finish(frames_.reduction(), group_.worldSize, frame));
    });
    return meet(step_.thread(), step_.thread(), kReduced);
  }

  __device__ __forceinline__ bool gather() {
    const int own = group_.rank;
    for (int turn = 0; turn < group_.worldSize; ++turn) {
      step_.stall(Point::kGather);
      const int receiver = group_.peerAt(turn);
      if (receiver != own) {
        forEachFrame(own, [&](uint32_t place, uint32_t /*frame*/) {
          carrier_.store(slot(receiver, own, place), take(own, place));
        });
      }
      const int owner = senderIn(turn);
      if (!meet(receiver, owner, kGathered)) {
        return false;
      }
      forEachFrame(owner, [&](uint32_t place, uint32_t frame) {
        frames_.storeResult(take(owner, place), frame);
      });
    }
    return true;
  }

 private:
  using Place = typename Wire::Carrier::Place;

  enum Phase : uint8_t { kScattered = 1, kReduced, kGathered };

  // The last turn is each rank's own.
  __device__ int senderIn(int turn) const {
    return (group_.rank + (2 * group_.worldSize) - 1 - turn) % group_.worldSize;
  }

  // A warp has the same places in every slice and phase.
  template <class Body>
  __device__ __forceinline__ void forEachFrame(int owner, const Body& body) const {
    const uint32_t first = owner * slices_.slice;
#pragma unroll 1
    for (uint32_t place = threadInGrid() / kWarp;
         place < slices_.slice && first + place < slices_.message;
         place += threadsInGrid() / kWarp) {
      body(place, first + place);
    }
  }

  // The slots of a whole chunk reach a few frames into the result area, which is otherwise unused.
  __device__ Place slot(int holder, int sender, uint32_t place) const {
    return holder == sender ? Place::toSelf(group_, place)
                            : Place::inHeap(group_.heapOf(holder), HeapMap::kStaging,
                                            (sender * slices_.slice) + place);
  }

  __device__ __forceinline__ typename Wire::Fragment take(int sender, uint32_t place) {
    return carrier_.unpack(carrier_.fetch(true, slot(group_.rank, sender, place)));
  }

  // Publishes the block's writes to one peer, and waits for another's. Thread r deals with rank r.
  __device__ __forceinline__ bool meet(int told, int awaited, Phase phase) {
    __syncthreads();
    if (step_.thread() == told) {
      announceRounds(step_, told, phase);
    }
    if (step_.thread() == awaited) {
      awaitRounds(step_, awaited, phase);
    }
    return step_.sync();
  }

  Step& step_;
  const Group& group_;
  TensorFrames<Wire> frames_;
  FrameSlices slices_;
  typename Wire::Carrier carrier_;
};

template <class Wire>
__global__ __launch_bounds__(kMaxThreads, 1)  //
    void pushInTurnsKernel(CAR_PARAMETER Group group, CAR_PARAMETER FusedTask task,
                           FrameSlices slices) {
  pdlWait(group, task);
  Step step(group);
  // Every block takes the headers, which show that the peers have done with their staging areas.
  HeaderExchange(step, task.signature).exchange();
  if (Turns<Wire> turns(step, task, slices); step.sync() && turns.scatter() && turns.reduce()) {
    turns.gather();
  }
  step.finish(poisonOf(task));
}

}  // namespace

void pushInTurns(const FusedCall& call) {
  const Group& group = call.group;
  visitFrames(call, [&]<class Wire>(std::type_identity<Wire> /*type*/, uint32_t frames) {
    const FrameSlices slices{frames, divideUp<uint32_t>(frames, group.worldSize)};
    Launch grid =
        Launch::covering(slices.slice, kMaxWarps, kMaxThreads, call.stream, group.maxBlocks);
    grid.dependent = group.dependentLaunch;
    launch<pushInTurnsKernel<Wire>, kForGroupsWithHeaps>(grid, group, call.task, slices);
  });
}

}  // namespace car
