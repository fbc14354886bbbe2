// The plain allreduce's instances of push_one_shot.cuh and push_two_shot.cuh.

#include "fused/instances.cuh"

namespace car {
namespace {

template <Push kForm>
struct Family {
  using Kernel = void (*)(Group, FusedTask, NoEnding);

  template <class T, int kCapacity>
  static Kernel kernel() {
    if constexpr (std::is_integral_v<T>) {
      return nullptr;
    } else {
      return pushKernel<kForm, StoreSums<T>, kCapacity>();
    }
  }
};

}  // namespace

void pushOneShot(const Group& group, const FusedTask& task, Stream stream) {
  const auto vectors = divideUp<uint32_t>(task.bytes, kVectorBytes);
  const Launch how = pushLaunch(group, vectors, stream);
  const auto instance =
      isLong(group, vectors) ? instanceFor<Family<Push::kLong>> : instanceFor<Family<Push::kShort>>;
  launch(instance(task.reduction.dtype, group.worldSize), how, group, task, {});
}

void pushTwoShot(const Group& group, FusedTask task, Stream stream) {
  task.slice = sliceVectors(task.bytes, group.worldSize);
  launch(instanceFor<Family<Push::kTwoShot>>(task.reduction.dtype, group.worldSize),
         pushLaunch(group, task.slice, stream), group, task, {});
}

void loadPushes(int worldSize) {
  loadInstances<Family<Push::kShort>>(worldSize);
  loadInstances<Family<Push::kLong>>(worldSize);
  loadInstances<Family<Push::kTwoShot>>(worldSize);
}

}  // namespace car
