#include "compute/cuda_compute.h"

#include "compute/launch.cuh"
#include "compute/runs.cuh"

namespace car {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kMostBlocks = 1 << 16;
constexpr int kColumns = 8;

// Each thread sums a few columns of one row.
template <class From, class To>
__global__ __launch_bounds__(kThreads) void sumRowsKernel(CAR_PARAMETER RowSum task) {
  using A = Accumulator<From>;
  const auto inRow = divideUp<int64_t>(task.to.width, kColumns);
  for (int64_t number = threadInGrid(); number < task.rows * inRow; number += threadsInGrid()) {
    const int64_t row = number / inRow;
    const int64_t column = (number - (row * inRow)) * kColumns;
    const int columns = upTo<kColumns>(task.from.width - column);
    const auto [begin, end] = task.termsOf(row);
    auto sums = filledWith<kColumns>(static_cast<A>(-0.0));
    for (int64_t term = begin; term < end; ++term) {
      const auto values = loadElements<kColumns>(task.rowOf<From>(term) + column, 0, columns,
                                                 narrow<From>(static_cast<A>(-0.0)));
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        sums[i] = add(sums[i], widen(values[i]));
      }
    }
    if (task.divisor > 1) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        sums[i] = average(sums[i], task.divisor);
      }
    }
    storeElements(reinterpret_cast<To*>(task.to.data) + (row * task.to.width) + column, sums, 0,
                  upTo<kColumns>(task.to.width - column));
  }
}

}  // namespace

void CudaRows::sum(const RowSum& task) {
  const int64_t items = task.rows * divideUp<int64_t>(task.to.width, kColumns);
  visitRowTypes(task.from.dtype, task.to.dtype, [&]<class From, class To>(From, To) {
    launch<sumRowsKernel<From, To>>(
        Launch::covering(items, kThreads, kThreads, stream_, kMostBlocks), task);
  });
}

}  // namespace car
