// A plain lookup for rows of any format. Block b takes the same segments on every rank.
//
// 1. The peers' headers say that their staging areas are free.
// 2. A row's owner writes its segments to their places in every rank's staging area.
// 3. After the closing barrier, each rank unpacks its own staging area.

#include <algorithm>

#include "device/barrier.cuh"
#include "operators/embedding/index_checks.cuh"
#include "operators/embedding/segments.cuh"

namespace car {
namespace {

__global__ __launch_bounds__(kMaxThreads,
                             1) void flaggedEmbeddingKernel(CAR_PARAMETER Group group,
                                                            CAR_PARAMETER LookupCall call,
                                                            CAR_PARAMETER EmbeddingTask task) {
  __shared__ uint32_t digest;
  const SegmentRange range{task.count * blockIdx.x / gridDim.x,
                           task.count * (blockIdx.x + 1) / gridDim.x, threadIdx.x, blockDim.x};
  const int peer = static_cast<int>(threadIdx.x);
  digest = 0;

  pdlWait();
  Step step(group);
  HeaderExchange(step, call.signature).exchange();
  // A header that block 0 has relayed gives the other blocks no ordering.
  if (group.heapsOnHost) {
    barrierWith(step, peer, Barrier::kOpening);
  }
  if (step.sync()) {
    step.stall(Point::kSend);
    IndexChecker checker(group);
    packSegments(task, range, checker, [&](uint32_t i, Vector value) {
#pragma unroll 1
      for (int rank = 0; rank < group.worldSize; ++rank) {
        storeRelaxed(areaIn(group.heapOf(rank), HeapMap::kStaging) + i, value);
      }
    });
    checker.addDigestTo(&digest);
    __syncthreads();
    if (threadIdx.x < kWarp) {
      exchangeChecksums(step, call.tiling, digest,
                        [&] { barrierWith(step, peer, Barrier::kClosing); });
    }
    if (step.sync()) {
      step.stall(Point::kRead);
      const Vector* staging = areaIn(group.ownHeap, HeapMap::kStaging);
      unpackSegments(task, range, [&](bool wanted, uint32_t i, Vector otherwise) {
        return loadRelaxedOr(wanted, staging + i, otherwise);
      });
    }
  }
  step.finish(poisonOf(call, task.dtype));
}

}  // namespace

void flaggedEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                      Stream stream) {
  const auto wanted = divideUp<uint32_t>(task.count * task.segments.vectors, kMaxThreads);
  launch<flaggedEmbeddingKernel, kForGroupsWithHeaps>(
      {std::min({wanted, task.count, group.maxBlocks}), kMaxThreads, stream, group.dependentLaunch},
      group, call, task);
}

}  // namespace car
