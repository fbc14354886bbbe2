// The pushed two-shot of a few rows, in which a thread has one vector. It uses the slots of
// push_two_shot.cuh, but its blocks divide the message by row, and each row has one owner.
//
// 1. A block of another rank's row writes its input to that rank, and polls for the result.
// 2. A block of this rank's row polls for the inputs, reduces them, and writes to every peer.
#pragma once

#include "algorithms/push_one_shot.cuh"
#include "algorithms/push_two_shot.cuh"
#include "device/roll_call.cuh"

namespace car {

/// The epilogue is lean, and the threads of a block have vectors of one slice.
template <Source S, Epilogue E, int kCapacity>
__global__ __launch_bounds__(kMaxThreads,
                             1) void shortTwoShotKernel(CAR_PARAMETER Group group,
                                                        CAR_PARAMETER typename E::Args epilogueArgs,
                                                        CAR_PARAMETER FusedTask task,
                                                        CAR_PARAMETER typename S::Args sourceArgs) {
  using Slots = TwoShotSlots<kCapacity>;
  if (threadIdx.x >= blockDim.x - task.rollCallThreads) {
    callRoll(group);
    return;
  }
  S source(group, task, sourceArgs);
  E epilogue(group, task, epilogueArgs);
  const ThreadRange range = epilogue.range();
  const bool exists = range.at(0) < task.vectors();
  const auto owner = static_cast<int>(range.lead / task.longest);
  const uint32_t place = range.at(0) - (owner * task.longest);
  if constexpr (PhasedSource<S>) {
    source.guess(exists, range.at(0));
  }

  pdlWait(group, epilogueArgs, task, sourceArgs);
  if (blockIdx.x < task.headerBlocks) {
    return onlyExchangeHeaders(group, task, epilogue);
  }
  Batch<1> own = loadBatch<1>(source, range, task.vectors());
  epilogue.loadConstants();
  Step step(group);
  finishBatch(source, own);
  const Slots slots(step);
  own.value[0] = neverEmpty(own.value[0]);
  step.stall(Point::kSend);
  if (owner == group.rank) {
    reducePushed<kCapacity>(step, task.vectors(), epilogue, own,
                            [&](int /*k*/, uint32_t sender) { return slots.input(sender, place); });
    own.value[0] = neverEmpty(own.value[0]);
    slots.sendResult(exists, place, own.value[0]);
  } else {
    const int peerIndex = owner - group.rank - 1 + (owner > group.rank ? 0 : group.worldSize);
    slots.sendInput(exists, peerIndex, place, own.value[0]);
    step.stall(Point::kGather);
    slots.receive([&](const auto& body) {
      body(own.value[0], {exists, owner, slots.result(peerIndex, place), {}});
    });
  }
  // A result shows that all ranks' blocks of this row are running.
  if (task.rollCallThreads == 0 && exists) {
    pdlLaunchDependents();
  }
  deliver<1>(step, epilogue, own);
  epilogue.finish(step);
}

}  // namespace car
