// Queues a staged form's local steps on a GPU. host_steps.h describes the methods.
#pragma once

#include <cstring>

#include "compute/cuda_compute.h"
#include "compute/launch.cuh"
#include "format/bad_index.h"
#include "operators/gpu_call.h"
#include "operators/redistribute/redistribute.h"

namespace car {

template <class Step>
__global__ void forEachKernel(int64_t items, CAR_PARAMETER Step step) {
  for (int64_t item = threadInGrid(); item < items; item += threadsInGrid()) {
    step(item);
  }
}

class GpuSteps {
 public:
  /// The scans need this memory, which cannot be borrowed once the exchange has been queued.
  explicit GpuSteps(const GpuCall& on)
      : on_(on), spanTotals_(borrow(kMostSpans * sizeof(int64_t))) {}

  Borrowed borrow(size_t bytes) const { return beforeSending(on_.memory).borrow(bytes); }

  Borrowed flat(const Layout& tensor) const {
    CudaCompute compute(on_.stream);
    return flattened(tensor, compute, beforeSending(on_.memory));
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

  void scan(int64_t* values, int64_t count) const;

  void exchange(const Rearrangement& call) const { call.queueOnGpu(on_); }

  void report(const Finding* finding) const;

 private:
  static constexpr int64_t kMostSpans = 1024;

  /// The words travel as kernels' arguments, so that a graph holds them.
  Borrowed uploadWords(std::span<const std::byte> bytes) const;

  const GpuCall& on_;
  Borrowed spanTotals_;
};

}  // namespace car
