// The FrameSource and the FrameEpilogue of a plain allreduce, from one tensor to another.
#pragma once

#include "algorithms/sum.cuh"
#include "algorithms/wires.cuh"

namespace car {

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

/// Calls `visitor(std::type_identity<Wire>{}, the number of frames)` with the call's wire.
template <class Visitor>
void visitFrames(const FusedCall& call, const Visitor& visitor) {
  visit(call.task.reduction.dtype, [&]<class T>(T /*type*/) {
    visitWire<T>(call.codec, [&]<class Wire>(std::type_identity<Wire> wire) {
      visitor(wire, divideUp<uint32_t>(call.task.bytes, Wire::kElements * sizeof(T)));
    });
  });
}

}  // namespace car
