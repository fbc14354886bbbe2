// The plain allreduce's instances of pull_two_shot.cuh.

#include "fused/instances.cuh"
#include "fused/pull_two_shot.cuh"

namespace car {
namespace {

struct Family {
  using Kernel = void (*)(Group, FusedTask, Offer, NoEnding);

  template <class T, int kCapacity>
  static Kernel kernel() {
    return pullTwoShotKernel<StoreSums<T>, kCapacity>;
  }
};

}  // namespace

void pullTwoShot(const Group& group, FusedTask task, const Offer& offer, Stream stream) {
  task.slice = sliceVectors(task.bytes, group.worldSize);
  launch(instanceFor<Family>(task.reduction.dtype, group.worldSize),
         spreadLaunch(group, task.slice, stream), group, task,
         withOwnSliceInPlace(offer, group, task), {});
}

void loadPullTwoShot(int worldSize) {
  loadInstances<Family>(worldSize);
}

}  // namespace car
