// An allreduce as a streamed two-shot: from one tensor to another.

#include "fused/epilogue.cuh"
#include "fused/streamed.cuh"

namespace car {
namespace {

template <class Wire>
struct TensorEnds {
  using Parcel = typename Wire::Parcel;

  __device__ const Reduction& reduction() const { return task.reduction; }
  __device__ static bool scatters() { return false; }
  __device__ static void keep(Wire& /*sum*/, uint32_t /*frame*/) {}

  __device__ void expect(uint32_t frame) const {
    const auto inLane =
        static_cast<uint32_t>(elementBytes(task.reduction.dtype)) * (Wire::kElements / kWarp);
    if (const uint32_t first = ((frame * kWarp) + laneInWarp()) * inLane; first < task.bytes) {
      prefetchLine(task.input + first);
    }
  }

  __device__ Parcel send(uint32_t frame) const {
    return Wire::send({task.input, task.bytes}, task.reduction, frame);
  }

  __device__ void deliver(const Parcel& parcel, uint32_t frame) const {
    Wire::deliver(parcel, {task.output, task.bytes}, task.reduction, frame);
  }

  const FusedTask& task;
};

template <class Wire>
__global__ __launch_bounds__(kMaxThreads,
                             1) void streamedTwoShotKernel(const __grid_constant__ Group group,
                                                           const __grid_constant__ FusedTask task,
                                                           const __grid_constant__ Cuts cuts) {
  const TensorEnds<Wire> ends{task};
  awaitEarlierKernels(group, task, cuts);
  Step step(group);
  streamRounds<Wire>(step, group, task.signature, cuts, ends);
  step.finish(poisonedBy(task), task.reduction.dtype);
}

template <class Visitor>
void visitWire(Codec codec, DType dtype, const Visitor& visitor) {
  if (codec == Codec::kNone) {
    visit(dtype, [&]<class T>(T /*type*/) { visitor(std::type_identity<Plain<T>>{}); });
  } else {
    visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
      visitor(std::type_identity<Coded<Block>>{});
    });
  }
}

}  // namespace

void streamedTwoShot(const Group& group, const FusedTask& task, Codec codec, Stream stream) {
  visitWire(codec, task.reduction.dtype, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    const size_t frameBytes = Wire::kElements * elementBytes(task.reduction.dtype);
    const Cuts cuts = Cuts::of<Wire>(group, divideUp<uint32_t>(task.bytes, frameBytes));
    launch(streamedTwoShotKernel<Wire>, cuts.launch(group, stream), group, task, cuts);
  });
}

void loadStreamedTwoShot() {
  const auto load = []<class Wire>(std::type_identity<Wire> /*type*/) {
    preload(streamedTwoShotKernel<Wire>);
  };
  for (const DType dtype : kDTypes) {
    visitWire(Codec::kNone, dtype, load);
  }
  for (const Codec codec : kCodecs) {
    visitWire(codec, DType::kFloat32, load);
  }
}

}  // namespace car
