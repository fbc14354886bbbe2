#include <cub/block/block_scan.cuh>

#include "device/bad_index.cuh"
#include "operators/batches/gpu_steps.cuh"

namespace car {
namespace {

constexpr int kThreads = 256;

using Scan = cub::BlockScan<int64_t, kThreads>;

struct Words {
  static constexpr size_t kCount = 256;

  int64_t at[kCount];
};

__global__ void storeWordsKernel(CAR_PARAMETER Words words, int64_t* to) {
  to[threadIdx.x] = words.at[threadIdx.x];
}

// Each block of a scan has `span` values.
__global__ __launch_bounds__(kThreads) void addSpansKernel(const int64_t* values, int64_t count,
                                                           int64_t span, int64_t* totals) {
  __shared__ Scan::TempStorage storage;
  const int64_t first = blockIdx.x * span;
  int64_t some = 0;
  for (int64_t i = first + threadIdx.x; i < min(first + span, count); i += kThreads) {
    some += values[i];
  }
  int64_t total = 0;
  Scan(storage).ExclusiveSum(some, some, total);
  if (threadIdx.x == 0) {
    totals[blockIdx.x] = total;
  }
}

__global__ __launch_bounds__(kThreads) void scanSpansKernel(int64_t* values, int64_t count,
                                                            int64_t span, const int64_t* totals) {
  __shared__ Scan::TempStorage storage;
  int64_t some = 0;
  for (uint32_t block = threadIdx.x; block < blockIdx.x; block += kThreads) {
    some += totals[block];
  }
  int64_t earlier = 0;
  Scan(storage).ExclusiveSum(some, some, earlier);
  for (int64_t done = 0; done < span; done += kThreads) {
    const int64_t i = (blockIdx.x * span) + done + threadIdx.x;
    int64_t before = 0;
    int64_t total = 0;
    __syncthreads();
    Scan(storage).ExclusiveSum(i < count ? values[i] : 0, before, total);
    if (i < count) {
      values[i] = earlier + before;
    }
    earlier += total;
  }
}

// The host's page may be gone once the communicator has failed.
__global__ void reportFindingKernel(CAR_PARAMETER Group group, const Finding* finding) {
  if (finding->isBad != 0 && loadRelaxed(&group.state->failed) == 0) {
    reportBadIndex(group, finding->badIndex);
  }
}

}  // namespace

void GpuSteps::scan(int64_t* values, int64_t count) const {
  const auto span = roundUp<int64_t>(divideUp(count, kMostSpans), kThreads);
  const Launch grid = Launch::covering(count, span, kThreads, on_.stream);
  auto* totals = reinterpret_cast<int64_t*>(spanTotals_.get());
  launch<addSpansKernel>(grid, values, count, span, totals);
  launch<scanSpansKernel>(grid, values, count, span, totals);
}

void GpuSteps::report(const Finding* finding) const {
  launch<reportFindingKernel>({1, 1, on_.stream}, on_.group, finding);
}

Borrowed GpuSteps::uploadWords(std::span<const std::byte> bytes) const {
  Borrowed copy = borrow(bytes.size());
  for (size_t done = 0; done < bytes.size(); done += sizeof(Words)) {
    const size_t size = std::min(bytes.size() - done, sizeof(Words));
    Words words{};
    std::memcpy(&words, &bytes[done], size);
    launch<storeWordsKernel>({1, static_cast<unsigned>(size / sizeof(int64_t)), on_.stream}, words,
                             reinterpret_cast<int64_t*>(copy.get() + done));
  }
  return copy;
}

}  // namespace car
