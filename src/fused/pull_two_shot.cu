// The plain allreduce's instances of pull_two_shot.cuh.

#include "fused/instances.cuh"
#include "fused/pull_two_shot.cuh"

namespace car {
namespace {

struct Family {
  using Kernel = void (*)(Group, FusedTask, Offer, NoEnding);

  template <class Sums, int kCapacity>
  static Kernel kernel() {
    return pullTwoShotKernel<Sums, kCapacity>;
  }
};

}  // namespace

void pullTwoShot(const Group& group, FusedTask task, const Offer& offer, Stream stream) {
  cutIntoSlices(task, group);
  launch(sumInstanceFor<Family>(task, group.worldSize), packedLaunch(group, task.longest, stream),
         group, task, withOwnSliceInPlace(offer, group, task), {});
}

void loadPullTwoShot(int worldSize) {
  loadSumInstances<Family>(worldSize);
}

}  // namespace car
