// Queues a staged form's local steps on a GPU. host_steps.h describes the methods.
#pragma once

#include <cub/block/block_scan.cuh>

#include "compute/cuda_compute.h"
#include "compute/launch.cuh"
#include "device/bad_index.cuh"
#include "operators/batches/team.h"
#include "operators/gpu_call.h"
#include "operators/redistribute/redistribute.h"

namespace car {

/// team.h describes the members.
struct ThreadBlock {
  static constexpr int64_t kSize = 256;

  __device__ static int64_t thread() { return threadIdx.x; }

  __device__ static PrefixSum scan(int64_t value) {
    using Scan = cub::BlockScan<int64_t, kSize, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    PrefixSum sums{};
    __syncthreads();
    Scan(storage).ExclusiveSum(value, sums.before, sums.total);
    return sums;
  }

  __device__ bool hasFailed() const { return loadRelaxed(&group.state->failed) != 0; }
  __device__ void report(const BadIndex& badIndex) const { reportBadIndex(group, badIndex); }

  const Group& group;
};

template <class Step>
__global__ void forEachKernel(int64_t items, CAR_PARAMETER Step step) {
  for (int64_t item = threadInGrid(); item < items; item += threadsInGrid()) {
    step(item);
  }
}

template <class Step>
__global__ __launch_bounds__(ThreadBlock::kSize) void forEachTileKernel(CAR_PARAMETER Group group,
                                                                        CAR_PARAMETER Step step) {
  step(ThreadBlock{group}, blockIdx.x);
}

class GpuSteps {
 public:
  explicit GpuSteps(const GpuCall& on) : on_(on) {}

  Borrowed borrow(size_t bytes) const { return beforeSending(on_.memory).borrow(bytes); }

  Borrowed flat(const Layout& tensor, size_t alignment = 1) const {
    CudaCompute compute(on_.stream);
    return flattened(tensor, compute, beforeSending(on_.memory), alignment);
  }

  template <class T>
  Borrowed upload(const std::vector<T>& table) const {
    static_assert(sizeof(T) % sizeof(int64_t) == 0);
    return uploadWords(std::as_bytes(std::span(table)));
  }

  template <class Step>
  void forEach(int64_t items, const Step& step) const {
    constexpr int kThreads = 256;
    constexpr int64_t kMostBlocks = 1 << 16;
    if (items > 0) {
      launch<forEachKernel<Step>>(
          Launch::covering(items, kThreads, kThreads, on_.stream, kMostBlocks), items, step);
    }
  }

  template <class Step>
  void forEachTile(int64_t tiles, const Step& step) const {
    if (tiles > 0) {
      launch<forEachTileKernel<Step>>(Launch::covering(tiles, 1, ThreadBlock::kSize, on_.stream),
                                      on_.group, step);
    }
  }

  void exchange(const Rearrangement& call) const { call.queueOnGpu(on_); }

 private:
  /// The words travel as kernels' arguments, so that a graph holds them.
  Borrowed uploadWords(std::span<const std::byte> bytes) const;

  const GpuCall& on_;
};

}  // namespace car
