// One-shot by pulling, for integers, and for messages that are too large to push.
//
// 1. A rank whose input the peers cannot read in place copies it to its staging area.
// 2. After the opening barrier, each rank reads all inputs whole, and reduces them into its output.
// 3. The closing barrier frees the inputs.
#pragma once

#include "algorithms/pull.cuh"

namespace car {

template <Source S, Epilogue E, int kCapacity>
__global__ __launch_bounds__(kMaxThreads, 2)  //
    void pullOneShotKernel(CAR_PARAMETER Group group, CAR_PARAMETER FusedTask task,
                           CAR_PARAMETER PeerInput own, CAR_PARAMETER typename E::Args epilogueArgs,
                           CAR_PARAMETER typename S::Args sourceArgs) {
  __shared__ InputPointers inputs;
  const Slice whole{0, task.vectors()};
  E epilogue(group, task, epilogueArgs);

  pdlWait(group, task, own, epilogueArgs, sourceArgs);
  epilogue.loadConstants();
  Step step(group);
  step.stall(Point::kSend);
  if (own.staged && step.ok()) {
    stageSlice(group, S(group, task, sourceArgs), epilogue.range(), whole);
  }
  if (openInputs(step, task.signature, own, inputs)) {
    pdlLaunchDependents();
    reduceInputs<kCapacity, Readers::kAll>(inputs, group, epilogue, whole,
                                           [](uint32_t /*place*/, Vector /*result*/) {});
    closeReads(step);
  }
  epilogue.finish(step);
}

template <>
struct Launcher<Method::kPullOneShot> {
  static void layOut(FusedLaunch& call) {
    call.grid = packedLaunch(call.group, call.task.vectors(), call.stream);
  }

  /// The kernel never calls `complete`, so it takes only elementwise epilogues.
  template <Source S, Epilogue E, int kCapacity>
  static bool queue(const FusedLaunch& call, const S::Args& source, const E::Args& epilogue) {
    if constexpr (E::kIsElementwise) {
      launch<pullOneShotKernel<S, E, kCapacity>, kCapacity>(call.grid, call.group, call.task,
                                                            call.input, epilogue, source);
    }
    return E::kIsElementwise;
  }
};

}  // namespace car
