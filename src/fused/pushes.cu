// The allreduce's instances of push_one_shot.cuh and push_two_shot.cuh.

#include "fused/instances.cuh"
#include "fused/pushes.cuh"

namespace car {
namespace {

template <Push kForm>
struct Family {
  using Kernel = void (*)(Group, FusedTask, NoEnding);

  template <class Sums, int kCapacity>
  static Kernel kernel() {
    if constexpr (std::is_integral_v<typename Sums::Element>) {
      return nullptr;
    } else {
      return pushKernel<kForm, Sums, kCapacity>();
    }
  }
};

template <Push kForm>
void push(const Group& group, const FusedTask& task, uint32_t threads, Stream stream,
          BlockSizes sizes = {}) {
  launch(sumInstanceFor<Family<kForm>>(task, group.worldSize),
         spreadLaunch(group, threads, stream, task.spared, sizes), group, task, {});
}

}  // namespace

void pushOneShot(const Group& group, FusedTask task, Stream stream) {
  const auto vectors = divideUp<uint32_t>(task.bytes, kVectorBytes);
  task.spared = sparedBlocks(group, vectors);
  if (task.spared > 0) {
    push<Push::kShort>(group, task, vectors, stream);
  } else {
    // Small blocks with full batches leave the next kernel room to start.
    const uint32_t batch = group.worldSize == 2 ? kLongPushBatch : 1;
    push<Push::kLong>(group, task, divideUp(vectors, batch), stream);
  }
}

void pushTwoShot(const Group& group, FusedTask task, Stream stream) {
  cutIntoSlices(task, group);
  // A thread has a vector of every slice, so small blocks are fastest.
  constexpr uint32_t kMostIfSpared = 320;
  constexpr uint32_t kMostOtherwise = 256;
  task.spared = sparedBlocks(group, task.longest, kMostIfSpared);
  push<Push::kTwoShot>(group, task, task.longest, stream,
                       {kMaxBlocks, task.spared > 0 ? kMostIfSpared : kMostOtherwise});
}

void loadPushes(int worldSize) {
  loadSumInstances<Family<Push::kShort>>(worldSize);
  loadSumInstances<Family<Push::kLong>>(worldSize);
  loadSumInstances<Family<Push::kTwoShot>>(worldSize);
}

}  // namespace car
