// Groups equal indices on a GPU: sorts tiles, merges those, and numbers the runs of equal keys.
//
// CUB's device-wide sort takes ten launches where a gradient's few thousand rows need two here, and
// its kernels cannot be loaded ahead. An index outside the table gets the table's size as its key.

#include <algorithm>
#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <utility>

#include "car/errors.h"
#include "compute/cuda_compute.h"
#include "compute/launch.cuh"
#include "format/bags.h"

namespace car {
namespace {

constexpr int kThreads = 256;
constexpr int kInThread = 8;
constexpr int64_t kTile = kThreads * kInThread;
constexpr int kRunsInMerge = 8;
constexpr int64_t kMostIndices = int64_t{1} << 31;
constexpr int64_t kMaxCountingBlocks = 1024;

using Scan = cub::BlockScan<int64_t, kThreads>;

struct Pairs {
  int64_t* keys;
  int64_t* positions;
};

__global__ __launch_bounds__(kThreads) void sortTilesKernel(Numbers indices, int64_t tableRows,
                                                            int bits, Pairs sorted) {
  using Sort = cub::BlockRadixSort<uint64_t, kThreads, kInThread, uint16_t>;
  __shared__ Sort::TempStorage storage;
  const int64_t first = blockIdx.x * kTile;
  uint64_t keys[kInThread];
  uint16_t places[kInThread];
#pragma unroll
  for (int k = 0; k < kInThread; ++k) {
    places[k] = (threadIdx.x * kInThread) + k;
    const int64_t index = first + places[k] < indices.count ? indices[first + places[k]] : -1;
    keys[k] = std::min<uint64_t>(index, tableRows);
  }
  Sort(storage).SortBlockedToStriped(keys, places, 0, bits);
#pragma unroll
  for (int k = 0; k < kInThread; ++k) {
    if (const int64_t i = first + (k * kThreads) + threadIdx.x; i < indices.count) {
      sorted.keys[i] = static_cast<int64_t>(keys[k]);
      sorted.positions[i] = first + places[k];
    }
  }
}

// The sorted runs of one merge. Such merges repeat every `period` pairs, a power of two.
struct Runs {
  uint32_t starts[kRunsInMerge + 1];
  uint32_t period;
  uint32_t longest;
};

// A pair's new place is the count of those before it in all runs of its merge. The runs are
// searched in lockstep to overlap their loads. Null positions mean that key i has position i.
template <int kRuns>
__global__ __launch_bounds__(kThreads) void mergeKernel(Pairs from, uint32_t count,
                                                        CAR_PARAMETER Runs runs, Pairs to) {
  const uint32_t i = threadInGrid();
  if (i >= count) {
    return;
  }
  const auto* keys = reinterpret_cast<const uint64_t*>(from.keys);
  const uint64_t key = keys[i];
  const uint32_t first = i & ~(runs.period - 1);
  // In run k, the pairs before `next[k]` precede this pair, and the search ends at `end[k]`.
  uint32_t next[kRuns];
  uint32_t end[kRuns];
  uint32_t place = first;
#pragma unroll
  for (int k = 0; k < kRuns; ++k) {
    next[k] = first + min(runs.starts[k], count - first);
    end[k] = first + min(runs.starts[k + 1], count - first);
    place -= next[k];
    if (next[k] <= i && i < end[k]) {
      next[k] = end[k] = i;
    }
  }
  for (uint32_t step = 1U << (31 - __clz(static_cast<int>(runs.longest))); step > 0; step /= 2) {
    uint64_t found[kRuns];
#pragma unroll
    for (int k = 0; k < kRuns; ++k) {
      found[k] = step <= end[k] - next[k] ? keys[next[k] + step - 1] : ~uint64_t{0};
    }
#pragma unroll
    for (int k = 0; k < kRuns; ++k) {
      // Equal keys keep their order.
      next[k] += found[k] < key + (end[k] <= i ? 1 : 0) ? step : 0;
    }
  }
#pragma unroll
  for (const uint32_t each : next) {
    place += each;
  }
  to.keys[place] = static_cast<int64_t>(key);
  to.positions[place] = from.positions == nullptr ? i : from.positions[i];
}

Launch covering(int64_t items, int64_t inBlock, Stream stream) {
  return Launch::covering(items, inBlock, kThreads, stream);
}

void merge(const Pairs& from, int64_t count, const Runs& runs, const Pairs& to, Stream stream) {
  const auto fits = [&](int most) { return int64_t{runs.starts[most]} >= count; };
  const Launch grid = covering(count, kThreads, stream);
  if (fits(2)) {
    launch<mergeKernel<2>>(grid, from, count, runs, to);
  } else if (fits(4)) {
    launch<mergeKernel<4>>(grid, from, count, runs, to);
  } else {
    launch<mergeKernel<kRunsInMerge>>(grid, from, count, runs, to);
  }
}

Runs givenRuns(std::span<const int64_t> lengths) {
  Runs runs{.starts = {}, .period = kMostIndices, .longest = 1};
  for (size_t k = 0; k < kRunsInMerge; ++k) {
    const uint32_t length = k < lengths.size() ? lengths[k] : 0;
    runs.starts[k + 1] = runs.starts[k] + length;
    runs.longest = std::max(runs.longest, length);
  }
  return runs;
}

Runs evenRuns(int64_t length) {
  Runs runs{.starts = {}, .period = 0, .longest = static_cast<uint32_t>(length)};
  for (int k = 1; k <= kRunsInMerge; ++k) {
    runs.period = runs.starts[k] = std::min(k * length, kMostIndices);
  }
  return runs;
}

// The sorted keys, and after them one that is outside the table. A block takes `span` keys.
struct SortedKeys {
  __device__ int64_t at(int64_t i) const { return i < count ? keys[i] : tableRows; }
  __device__ bool startsRun(int64_t i) const { return i == 0 || at(i) != at(i - 1); }

  const int64_t* keys;
  int64_t count;
  int64_t tableRows;
  int64_t span;
};

__global__ __launch_bounds__(kThreads) void countRunsKernel(SortedKeys sorted, int64_t* counts) {
  int64_t count = 0;
  for (int64_t done = 0; done < sorted.span; done += kThreads) {
    count += __syncthreads_count(
        sorted.startsRun((blockIdx.x * sorted.span) + done + threadIdx.x) ? 1 : 0);
  }
  if (threadIdx.x == 0) {
    counts[blockIdx.x] = count;
  }
}

__global__ __launch_bounds__(kThreads) void numberRunsKernel(SortedKeys sorted,
                                                             const int64_t* counts, Numbers indices,
                                                             Groups groups,
                                                             GroupCount* groupCount) {
  __shared__ Scan::TempStorage storage;
  int64_t some = 0;
  for (uint32_t block = threadIdx.x; block < blockIdx.x; block += kThreads) {
    some += counts[block];
  }
  int64_t earlier = 0;
  Scan(storage).ExclusiveSum(some, some, earlier);
  for (int64_t done = 0; done < sorted.span; done += kThreads) {
    const int64_t i = (blockIdx.x * sorted.span) + done + threadIdx.x;
    const bool starts = sorted.startsRun(i);
    int64_t group = 0;
    int64_t total = 0;
    __syncthreads();
    Scan(storage).ExclusiveSum(int64_t{starts ? 1 : 0}, group, total);
    group += earlier;
    earlier += total;
    if (!starts) {
      continue;
    }
    groups.starts[group] = i;
    if (sorted.at(i) < sorted.tableRows) {
      groups.keys[group] = sorted.at(i);
      continue;
    }
    const int64_t stray = i < sorted.count ? groups.positions[i] : -1;
    // After a failed exchange, the runs were not sorted, and a position may be anything.
    *groupCount = {group, stray, stray >= 0 && stray < indices.count ? indices[stray] : 0};
    for (; group % Groups::kKeyPadding != 0; ++group) {
      groups.keys[group] = sorted.tableRows;
    }
  }
}

}  // namespace

void CudaRows::group(const Layout& indices, std::span<const int64_t> runs, int64_t tableRows,
                     const Groups& groups, GroupCount* groupCount) {
  const int64_t count = indices.count;
  const Numbers given{indices.data, count, indices.dtype};
  if (count >= kMostIndices) {
    throw Error("on a GPU, the ranks of a sparse allreduce must have fewer than 2^31 rows");
  }
  const Borrowed memory = memory_.borrow(((3 * count) + kMaxCountingBlocks) * sizeof(int64_t));
  auto* words = reinterpret_cast<int64_t*>(memory.get());
  Pairs sorted{words, groups.positions};
  Pairs spare{words + count, words + (2 * count)};
  int64_t* counts = words + (3 * count);  // NOLINT(misc-const-correctness): a kernel writes it.

  if (!runs.empty() && runs.size() <= kRunsInMerge) {
    merge({reinterpret_cast<int64_t*>(indices.data), nullptr}, count, givenRuns(runs), sorted,
          stream_);
  } else {
    // The buffers start in the order that makes the last merge write to `groups.positions`.
    for (int64_t run = kTile; run < count; run *= kRunsInMerge) {
      std::swap(sorted, spare);
    }
    const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(tableRows) | 1));
    launch<sortTilesKernel>(covering(count, kTile, stream_), given, tableRows, bits, sorted);
    for (int64_t run = kTile; run < count; run *= kRunsInMerge) {
      merge(sorted, count, evenRuns(run), spare, stream_);
      std::swap(sorted, spare);
    }
  }
  const auto span = roundUp<int64_t>(divideUp(count + 1, kMaxCountingBlocks), kThreads);
  const SortedKeys keys{sorted.keys, count, tableRows, span};
  launch<countRunsKernel>(covering(count + 1, span, stream_), keys, counts);
  launch<numberRunsKernel>(covering(count + 1, span, stream_), keys, counts, given, groups,
                           groupCount);
}

}  // namespace car
