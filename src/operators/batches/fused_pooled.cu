// The pooled all-to-all in one kernel, which also encodes the sums and puts them in their columns.

#include "operators/batches/matrix_parts.cuh"

namespace car {
namespace {

template <class Wire>
struct MatrixFrames {
  __device__ __forceinline__ void prefetch(int rank, uint32_t frame) const {
    PartSpan(task.sent, task.runs, rank)
        .prefetch(((frame * kWarp) + laneInWarp()) * (vectorsInFrame<Wire>(task.wireType) / kWarp));
  }

  __device__ __forceinline__ typename Wire::Fragment load(int rank, uint32_t frame) const {
    return Wire::send(PartSpan(task.sent, task.runs, rank), reduction(), frame);
  }

  __device__ __forceinline__ void store(const typename Wire::Fragment& fragment, int rank,
                                        uint32_t frame) const {
    Wire::deliver(fragment, PartSpan(task.received, task.runs, rank), reduction(), frame);
  }

  __device__ Reduction reduction() const { return {task.wireType, ReduceOp::kSum, {}}; }

  const PooledTask& task;
};

template <class Wire>
__global__ __launch_bounds__(kMaxThreads,
                             1) void pooledKernel(CAR_PARAMETER Group group,
                                                  CAR_PARAMETER FramePartition partition,
                                                  CAR_PARAMETER PooledTask task) {
  const MatrixFrames<Wire> frames{task};
  pdlWait(group, partition);
  Step step(group);
  allToAllRounds<Wire>(step, task.signature, partition, sentFrames<Wire>(task), frames, frames);
  closeReads(step);
  step.finish(poisonOf(task));
}

}  // namespace

// The plain wire of float32 carries the bits of any dtype.
void fusedPooled(const Group& group, const PooledTask& task, Stream stream) {
  visitWire<float>(task.codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    const FramePartition partition = partitionOf<Wire>(group, task);
    launch<pooledKernel<Wire>, kForGroupsWithHeaps>(partition.launch(group, stream), group,
                                                    partition, task);
  });
}

}  // namespace car
