// An allreduce as a streamed two-shot: from one tensor to another.

#include "algorithms/streamed.cuh"
#include "algorithms/tensor_frames.cuh"

namespace car {
namespace {

template <class Wire>
__global__ __launch_bounds__(kMaxThreads,
                             1) void streamedTwoShotKernel(CAR_PARAMETER Group group,
                                                           CAR_PARAMETER FusedTask task,
                                                           CAR_PARAMETER FramePartition partition) {
  const TensorFrames<Wire> frames{task};
  pdlWait(group, task, partition);
  Step step(group);
  streamRounds<Wire>(step, task.signature, partition, frames, frames);
  step.finish(poisonOf(task));
}

}  // namespace

void streamedTwoShot(const FusedCall& call) {
  visitFrames(call, [&]<class Wire>(std::type_identity<Wire> /*type*/, uint32_t frames) {
    const auto partition = FramePartition::of<Wire>(call.group, frames);
    launch<streamedTwoShotKernel<Wire>, kForGroupsWithHeaps>(
        partition.launch(call.group, call.stream), call.group, call.task, partition);
  });
}

}  // namespace car
