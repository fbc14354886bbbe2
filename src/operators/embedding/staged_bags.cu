#include <algorithm>

#include "algorithms/launch_constants.h"
#include "operators/embedding/index_checks.cuh"
#include "operators/embedding/pooling.cuh"

namespace car {
namespace {

constexpr int64_t kThreads = 256;

// The grid depends on nothing local to a rank, so that the ranks' digests agree.
Launch covering(int64_t units, Stream stream) {
  return Launch::covering(units, kThreads, kThreads, stream, fitted::kPoolingBlocks);
}

__global__ void uploadKernel(CAR_PARAMETER SomeTables tables, PooledTable* to) {
  to[threadIdx.x] = tables.at[threadIdx.x];
}

// The units are taken table by table, so that the GPU reads few tables at a time.
template <class A>
__global__ __launch_bounds__(kThreads, sizeof(A) == 4 ? 2 : 1) void poolKernel(
    CAR_PARAMETER Group group, CAR_PARAMETER BagTask task, CAR_PARAMETER Sums sums,
    IndexChecksum* own, Finding* finding) {
  __shared__ WarpPicks picks[kThreads / kWarp];
  const Pool pool(task);
  __syncthreads();
  IndexChecker checker(group, finding);
  const int64_t units = task.batch * task.units;
  for (int64_t number = threadInGrid(); number - laneInWarp() < units; number += threadsInGrid()) {
    const Unit unit = pool.unitByTable(std::min(number, units - 1));
    const UnitSums<A> found =
        pool.sum<A>(unit, number < units, picks[threadIdx.x / kWarp], checker);
    A* sample = reinterpret_cast<A*>(sums.data) + sums.startOf(unit.sample);
    storeElements(sample + unit.from->firstColumn + unit.column, found, 0,
                  number < units ? unit.columns() : 0);
  }
  if (own != nullptr) {
    checker.addDigestTo(own);
  }
}

template <class A>
__global__ __launch_bounds__(kThreads) void finishKernel(CAR_PARAMETER BagTask task,
                                                         const std::byte* sums, int64_t first,
                                                         int64_t count) {
  const Pool pool(task);
  __syncthreads();
  for (int64_t number = threadInGrid(); number < count * task.units; number += threadsInGrid()) {
    const Unit unit = pool.unitBySample((first * task.units) + number);
    const A* own =
        reinterpret_cast<const A*>(sums) + pool.firstElementOf(unit) - (first * task.width);
    pool.finish(unit, loadElements<kUnitColumns>(own, 0, unit.columns()), 0, unit.columns(), first);
  }
}

}  // namespace

void uploadTables(const PooledTable* tables, int count, PooledTable* to, Stream stream) {
  for (int done = 0; done < count; done += SomeTables::kCount) {
    const int size = std::min(count - done, SomeTables::kCount);
    SomeTables some{};
    std::copy_n(tables + done, size, some.at);
    launch<uploadKernel>({1, static_cast<unsigned>(size), stream}, some, to + done);
  }
}

void poolBags(const Group& group, const BagTask& task, const Sums& sums, IndexChecksum* own,
              Finding* finding, Stream stream) {
  visitWide(sums.dtype, [&]<class A>(A /*type*/) {
    launch<poolKernel<A>>(covering(task.batch * task.units, stream), group, task, sums, own,
                          finding);
  });
}

void finishBags(const BagTask& task, const std::byte* sums, DType wide, int64_t first,
                int64_t count, Stream stream) {
  visitWide(wide, [&]<class A>(A /*type*/) {
    launch<finishKernel<A>>(covering(count * task.units, stream), task, sums, first, count);
  });
}

}  // namespace car
