// An allreduce as a streamed two-shot: from one tensor to another.

#include "algorithms/streamed.cuh"
#include "algorithms/sum.cuh"

namespace car {
namespace {

template <class Wire>
struct TensorFrames {
  using Fragment = typename Wire::Fragment;

  __device__ const Reduction& reduction() const { return task.reduction; }
  __device__ static bool scatters() { return false; }
  __device__ static void storeSum(Wire& /*sum*/, uint32_t /*frame*/) {}

  // Prefetching the next frame saves 3 to 5% on large messages.
  __device__ void prefetch(uint32_t frame) const {
    const auto inLane =
        static_cast<uint32_t>(elementBytes(task.reduction.dtype)) * (Wire::kElements / kWarp);
    if (const uint32_t first = ((frame * kWarp) + laneInWarp()) * inLane; first < task.bytes) {
      prefetchLine(task.input + first);
    }
  }

  __device__ Fragment load(uint32_t frame) const {
    return Wire::send({task.input, task.bytes}, task.reduction, frame);
  }

  __device__ void storeResult(const Fragment& fragment, uint32_t frame) const {
    Wire::deliver(fragment, {task.output, task.bytes}, task.reduction, frame);
  }

  const FusedTask& task;
};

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
  const FusedTask& task = call.task;
  visit(task.reduction.dtype, [&]<class T>(T /*type*/) {
    visitWire<T>(call.codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
      const auto frames = divideUp<uint32_t>(task.bytes, Wire::kElements * sizeof(T));
      const auto partition = FramePartition::of<Wire>(call.group, frames);
      launch<streamedTwoShotKernel<Wire>, kForGroupsWithHeaps>(
          partition.launch(call.group, call.stream), call.group, task, partition);
    });
  });
}

}  // namespace car
