// One-shot by pulling: for integers, and for messages too large to push.
//
// 1. A rank whose input the peers cannot read in place copies it to its staging area.
// 2. After the opening barrier, each rank reads all inputs whole, and reduces them into its output.
// 3. The closing barrier frees the inputs.

#include "fused/instances.cuh"
#include "fused/pull.cuh"

namespace car {
namespace {

template <class Epilogue, int kCapacity>
__global__ __launch_bounds__(kMaxThreads,
                             2) void pullOneShotKernel(const __grid_constant__ Group group,
                                                       const __grid_constant__ FusedTask task,
                                                       const __grid_constant__ Offer offer) {
  __shared__ Sources sources;
  const LocalSpan input(task.input, task.bytes);
  const Epilogue epilogue(group, task, {});

  awaitEarlierKernels(group, task, offer);
  Step step(group);
  step.stall(Point::kSend);
  if (offer.staged && step.ok()) {
    stage([&](bool wanted, uint32_t i) { return loadInputIf<Epilogue>(wanted, task, i); },
          areaIn(group.ownHeap, HeapMap::kStaging), 0, input.vectors());
  }
  if (openSources(step, group, task.signature, offer, sources)) {
    admitNextKernel();
    reduceSources<kCapacity, Readers::kAll>(sources, group, epilogue, {0, input.vectors()},
                                            [](uint32_t /*place*/, Vector /*result*/) {});
    closeSources(step);
  }
  epilogue.finish(step);
}

struct Family {
  using Kernel = void (*)(Group, FusedTask, Offer);

  template <class Sums, int kCapacity>
  static Kernel kernel() {
    return pullOneShotKernel<Sums, kCapacity>;
  }
};

}  // namespace

void pullOneShot(const Group& group, const FusedTask& task, const Offer& offer, Stream stream) {
  launch(sumInstanceFor<Family>(task, group.worldSize),
         packedLaunch(group, divideUp<uint32_t>(task.bytes, kVectorBytes), stream), group, task,
         offer);
}

void loadPullOneShot(int worldSize) {
  loadSumInstances<Family>(worldSize);
}

}  // namespace car
