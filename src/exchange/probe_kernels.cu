#include "compute/launch.cuh"
#include "device/wait.cuh"
#include "exchange/probe_kernels.h"
#include "format/hash.h"

namespace car {
namespace {

// A block has a run of vectors for each rank. The blocks' runs are spread over all pages of an
// area.
constexpr uint32_t kBlocks = 16;

__device__ Vector* placeIn(std::byte* heap, size_t area, size_t areaBytes, int rank) {
  return areaIn(heap, area + (areaBytes / kBlocks * blockIdx.x)) + (rank * kMaxThreads) +
         threadIdx.x;
}

__device__ Vector* pushedPlace(std::byte* heap, int sender) {
  return placeIn(heap, HeapMap::kStaging, kChunkBytes, sender);
}

__device__ Vector* pulledPlace(std::byte* heap, int reader) {
  return placeIn(heap, HeapMap::kResult, kChunkBytes / 2, reader);
}

__device__ Vector patternOf(int round, int from, int to) {
  const uint64_t link = (((round * kMaxPeers) + from) * kMaxPeers) + to + 1;
  const uint64_t bits = mix(link << 32 | threadInGrid(), kGoldenRatio);
  return {bits, ~bits};
}

__global__ void writeProbesKernel(CAR_PARAMETER Group group, int round) {
  for (int peer = 0; peer < group.worldSize; ++peer) {
    const Vector pattern = patternOf(round, group.rank, peer);
    storeRelaxed(pushedPlace(group.heapOf(peer), group.rank), pattern);
    storeRelaxed(pulledPlace(group.ownHeap, peer), pattern);
  }
  fenceAcquireRelease();
}

__global__ void verifyProbesKernel(CAR_PARAMETER Group group, int round, ProbeFaults* faults) {
  for (int peer = 0; peer < group.worldSize; ++peer) {
    const auto compare = [&](const Vector* place, uint32_t& wrong) {
      const Vector found = loadRelaxed(place);
      const Vector pattern = patternOf(round, peer, group.rank);
      if (found.low != pattern.low || found.high != pattern.high) {
        atomicOr(&wrong, 1U << peer);
      }
    };
    compare(pushedPlace(group.ownHeap, peer), faults->pushes);
    compare(pulledPlace(group.heapOf(peer), group.rank), faults->pulls);
  }
}

}  // namespace

void writeProbes(const Group& group, int round, Stream stream) {
  launch<writeProbesKernel>({kBlocks, kMaxThreads, stream}, group, round);
}

void verifyProbes(const Group& group, int round, ProbeFaults* faults, Stream stream) {
  launch<verifyProbesKernel>({kBlocks, kMaxThreads, stream}, group, round, faults);
}

}  // namespace car
