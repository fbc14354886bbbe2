// An all-to-all whose parts have fixed rooms, and counts that only the GPUs know.

#include "algorithms/all_to_all.cuh"
#include "operators/redistribute/moves.cuh"

namespace car {
namespace {

using Wire = Plain<float>;

struct PitchedParts {
  __device__ const PitchedSpan& sentTo(int rank) const {
    return rank == ownRank ? task.own : task.sent[rank];
  }

  __device__ static void prefetch(int /*rank*/, uint32_t /*frame*/) {}

  __device__ Wire::Fragment load(int rank, uint32_t frame) const {
    Wire::Fragment fragment;
    forEachVector<Wire::kVectors>([&](int k, uint32_t i, bool /*exists*/) {
      fragment[k] = loadFrom(sentTo(rank), (frame * Wire::kVectors) + i);
    });
    return fragment;
  }

  __device__ void store(const Wire::Fragment& fragment, int rank, uint32_t frame) const {
    forEachVector<Wire::kVectors>([&](int k, uint32_t i, bool /*exists*/) {
      storeTo(rank == ownRank ? task.kept : task.received[rank], (frame * Wire::kVectors) + i,
              fragment[k]);
    });
  }

  const MoveTask& task;
  int ownRank;
};

__global__ __launch_bounds__(kMaxThreads,
                             1) void countedMovesKernel(CAR_PARAMETER Group group,
                                                        CAR_PARAMETER MoveTask task,
                                                        CAR_PARAMETER FramePartition partition,
                                                        const int64_t* counts) {
  const PitchedParts parts{task, group.rank};
  pdlWait();
  Step step(group);
  size_t bytes = 0;
  if (const int rank = step.thread(); rank < group.worldSize) {
    bytes = std::min(counts[rank] * elementBytes(task.reduction.dtype), parts.sentTo(rank).bytes);
  }
  allToAllRounds<Wire>(step, task.signature, partition,
                       divideUp(bytes, Wire::kVectors * kVectorBytes), parts, parts);
  closeReads(step);
  step.finish(PoisonParts{task});
}

}  // namespace

void countedMoves(const Group& group, const MoveTask& task, const int64_t* counts, Stream stream) {
  const FramePartition partition =
      allToAllPartition<Wire>(group, divideUp<uint32_t>(task.longest, Wire::kVectors));
  launch<countedMovesKernel, kForGroupsWithHeaps>(partition.launch(group, stream), group, task,
                                                  partition, counts);
}

}  // namespace car
