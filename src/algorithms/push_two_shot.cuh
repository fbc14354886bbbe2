// Two-shot by pushing, for messages of middle size. It crosses the link twice, and has no barrier.
//
// 1. Each rank writes slice r of its input to a slot in rank r's heap.
// 2. Rank r polls those, reduces them, and writes the result to another slot in every peer's heap.
// 3. Each rank polls for the peers' results.
#pragma once

#include "algorithms/push.cuh"
#include "algorithms/slices.cuh"

namespace car {

/// The first slots are for inputs, by the sender's rank. The others are for results, by the
/// sender's index among the receiver's peers. A `place` counts from the start of a slice.
template <int kCapacity>
class TwoShotSlots : public PushSlots<kCapacity> {
 public:
  __device__ explicit TwoShotSlots(ThreadStep& step)
      : PushSlots<kCapacity>(step), group_(step.group()) {}

  __device__ Vector* input(uint32_t sender, uint32_t place) const {
    return this->own(place) + (sender * kSlotVectors);
  }

  __device__ Vector* result(int peerIndex, uint32_t place) const {
    return this->own(kResults + place) + (peerIndex * kSlotVectors);
  }

  __device__ __forceinline__ void sendInput(bool wanted, int peerIndex, uint32_t place,
                                            Vector value) const {
    const uint32_t slot = group_.rankAt(group_.peerAt(peerIndex)) * kSlotVectors;
    this->send(wanted, group_.peerHeaps[peerIndex], slot + place, value);
  }

  /// This rank is the last peer of its first peer, and so on backwards.
  __device__ __forceinline__ void sendResult(bool wanted, uint32_t place, Vector value) const {
    const uint32_t last = kResults + ((group_.worldSize - 2) * kSlotVectors);
    this->sendToAll(wanted, last + place, value, 0, -kSlotVectors);
  }

 private:
  static constexpr int kSlotVectors = HeapMap::sliceSlotBytes(kCapacity) / kVectorBytes;
  static constexpr uint32_t kResults = kCapacity * kSlotVectors;

  const Group& group_;
};

template <Epilogue E, int kCapacity>
constexpr int kResidentTwoShotBlocks = E::kIsLean && kCapacity <= 4 ? 2 : 1;

template <Source S, Epilogue E, int kCapacity>
__global__ __launch_bounds__(kMaxThreads, kResidentTwoShotBlocks<E, kCapacity>)  //
    void pushTwoShotKernel(CAR_PARAMETER Group group, CAR_PARAMETER FusedTask task,
                           CAR_PARAMETER typename E::Args epilogueArgs,
                           CAR_PARAMETER typename S::Args sourceArgs) {
  using Foreign = ForeignVectors<kCapacity, 1>;
  const S source(group, task, sourceArgs);
  E epilogue(group, task, epilogueArgs);
  const ThreadRange start = epilogue.range();
  const auto load = [&](const InSlice& at) { return source.loadIf(at.exists, at.index); };

  pdlWait(group, task, epilogueArgs, sourceArgs);
  if constexpr (!E::kIsLean) {
    letOtherBlocksLaunchDependents();
  } else if (blockIdx.x < task.headerBlocks) {
    return onlyExchangeHeaders(group, task, epilogue);
  }
  Foreign inputs(task, start, load);  // This overlaps the step's loads.
  epilogue.loadConstants();
  Step step(group);
  const TwoShotSlots<kCapacity> slots(step);
  sendWithHeaders(step, task.signature, [&] {
    step.stall(Point::kSend);
#pragma unroll 1
    for (ThreadRange range = start;; inputs = Foreign(task, range, load)) {
      inputs.forEach(task, range, [&](Vector& value, const InSlice& at) {
        slots.sendInput(at.exists, at.peerIndex, at.place, neverEmpty(value));
      });
      if (range = range.after(1); range.lead >= task.longest) {
        break;
      }
    }
  });

#pragma unroll 1
  for (ThreadRange range = start; range.lead < task.own.count; range = range.after(1)) {
    const uint32_t place = range.at(0);
    const bool exists = place < task.own.count;
    const uint32_t index = exists ? task.own.begin + place : kNowhere;
    Batch<1> own{{index}, {neverEmpty(source.loadIf(exists, index))}};
    reducePushed<kCapacity>(step, kNowhere, epilogue, own,
                            [&](int /*k*/, uint32_t sender) { return slots.input(sender, place); });
    // A thread without a vector has heard from no peer.
    if (exists) {
      pdlLaunchDependents();
    }
    const Vector result = neverEmpty(own.value[0]);
    slots.sendResult(exists, place, result);
    epilogue.storeResult(index, result);
  }

  step.stall(Point::kGather);
#pragma unroll 1
  for (ThreadRange range = start; range.lead < task.longest; range = range.after(1)) {
    Foreign results(task, range, [](const InSlice& /*at*/) { return Vector{}; });
    results.reloadOwn(task, range, epilogue);
    slots.receive([&](const auto& body) {
      results.forEach(task, range, [&](Vector& value, const InSlice& at) {
        Vector* slot = slots.result(at.peerIndex, at.place);
        body(value, {at.exists, group.peerAt(at.peerIndex), slot, {}});
      });
    });
    deliver<Foreign::kCount>(step, epilogue, results.batch);
  }
  epilogue.finish(step);
}

template <>
struct Launcher<Method::kPushTwoShot> {
  static void layOut(FusedLaunch& call) {
    FusedTask& task = call.task;
    cutIntoSlices(task, call.group);
    task.headerBlocks =
        headerBlocksFor(call.group, task.longest, fitted::kTwoShotThreadsWithHeaderBlock);
    call.grid = spreadLaunch(
        call.group, task.longest, call.stream, task.headerBlocks, kMaxBlocks,
        task.headerBlocks > 0 ? fitted::kTwoShotThreadsWithHeaderBlock : fitted::kTwoShotThreads);
  }

  template <Source S, Epilogue E, int kCapacity>
  static bool queue(const FusedLaunch& call, const S::Args& source, const E::Args& epilogue) {
    constexpr bool kExists = kCapacity > 2 && !std::is_integral_v<typename E::Element>;
    if constexpr (kExists) {
      launch<pushTwoShotKernel<S, E, kCapacity>, kCapacity>(call.grid, call.group, call.task,
                                                            epilogue, source);
    }
    return kExists;
  }
};

}  // namespace car
