// A plain lookup of any rows. Blocks of one number have the same segments on every rank.
//
// 1. The peers' headers say that their staging areas are free.
// 2. A row's owner writes its segments to their places in every rank's staging area.
// 3. After the closing barrier, each rank unpacks its own staging area.

#include <algorithm>

#include "compute/segments.cuh"
#include "exchange/inspection.cuh"
#include "exchange/sources.cuh"
#include "fused/lookup_kernels.h"

namespace car {
namespace {

__global__ __launch_bounds__(kMaxThreads, 1) void flaggedEmbeddingKernel(
    const __grid_constant__ Group group, const __grid_constant__ LookupCall call,
    const __grid_constant__ EmbeddingTask task) {
  __shared__ uint32_t digest;
  const Share share{task.count * blockIdx.x / gridDim.x, task.count * (blockIdx.x + 1) / gridDim.x,
                    threadIdx.x, blockDim.x};
  const int peer = static_cast<int>(threadIdx.x);
  digest = 0;

  awaitEarlierKernels();
  Step step(group);
  step.compareHeaders(call.signature);
  // A relayed header orders nothing.
  if (group.heapsOnHost && step.isPeer(peer)) {
    step.arrive(peer, Barrier::kOpening);
    step.awaitArrival(peer, Barrier::kOpening);
  }
  if (step.syncBlock()) {
    step.stall(Point::kSend);
    Inspector inspector(group);
    packSegments(task, share, inspector, [&](uint32_t i, Vector value) {
#pragma unroll 1
      for (int rank = 0; rank < group.worldSize; ++rank) {
        storeRelaxed(areaIn(group.heaps[rank], HeapMap::kStaging) + i, value);
      }
    });
    inspector.addDigestTo(&digest);
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const Testimony testimony(step, group, call.tiling, digest);
      testimony.send();
      if (step.isPeer(peer)) {
        step.arrive(peer, Barrier::kClosing);
        step.awaitArrival(peer, Barrier::kClosing);
      }
      testimony.compare();
    }
    if (step.syncBlock()) {
      step.stall(Point::kRead);
      const Vector* staging = areaIn(group.ownHeap, HeapMap::kStaging);
      unpackSegments(task, share, [&](bool wanted, uint32_t i, Vector otherwise) {
        return loadRelaxedOr(wanted, staging + i, otherwise);
      });
    }
  }
  step.finish({call.output.data, static_cast<uint32_t>(call.output.bytes)}, task.dtype);
}

}  // namespace

void flaggedEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                      Stream stream) {
  const auto wanted = divideUp<uint32_t>(task.count * task.segments.vectors, kMaxThreads);
  launch(
      flaggedEmbeddingKernel,
      {std::min({wanted, task.count, group.maxBlocks}), kMaxThreads, stream, group.dependentLaunch},
      group, call, task);
}

void loadFlaggedEmbedding() {
  preload(flaggedEmbeddingKernel);
}

}  // namespace car
