// One-shot by pulling: for integers, and for messages too large to push.
//
// 1. A rank whose input the peers cannot read in place copies it to its staging area.
// 2. After the opening barrier, each rank reads all inputs whole, and reduces them into its output.
// 3. The closing barrier frees the inputs.

#include "fused/instances.cuh"
#include "fused/pull.cuh"

namespace car {
namespace {

template <class T, int kCapacity>
__global__ __launch_bounds__(kMaxThreads,
                             2) void pullOneShotKernel(const __grid_constant__ Group group,
                                                       const __grid_constant__ FusedTask task,
                                                       const __grid_constant__ Offer offer) {
  __shared__ Sources sources;
  const LocalSpan input(task.input, task.bytes);
  const StoreSums<T> epilogue(group, task, {});

  awaitEarlierKernels(group, task, offer);
  Step step(group);
  step.stall(Point::kSend);
  if (offer.staged && step.ok()) {
    stage(input, areaOf(group, group.rank, HeapMap::kStaging), 0, input.vectors());
  }
  if (openSources(step, group, task.signature, offer, sources)) {
    reduceSources<kCapacity>(sources, group.worldSize, epilogue, 0, input.vectors(),
                             [](uint32_t /*i*/, Vector /*result*/) {});
    closeSources(step, Done::kReads);
  }
  epilogue.finish(step);
}

struct Family {
  using Kernel = void (*)(Group, FusedTask, Offer);

  template <class T, int kCapacity>
  static Kernel kernel() {
    return pullOneShotKernel<T, kCapacity>;
  }
};

}  // namespace

void pullOneShot(const Group& group, const FusedTask& task, const Offer& offer, Stream stream) {
  launch(instanceFor<Family>(task.reduction.dtype, group.worldSize),
         spreadLaunch(group, divideUp<uint32_t>(task.bytes, kVectorBytes), stream), group, task,
         offer);
}

void loadPullOneShot(int worldSize) {
  loadInstances<Family>(worldSize);
}

}  // namespace car
