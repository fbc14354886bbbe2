#include <algorithm>

#include "operators/embedding/index_checks.cuh"
#include "operators/embedding/segments.cuh"

namespace car {
namespace {

constexpr uint32_t kThreads = 256;

// The grid has about as many threads as the segments' teams need.
Launch covering(const EmbeddingTask& task, Stream stream) {
  return {divideUp(task.count * std::min<uint32_t>(task.segments.vectors, kWarp), kThreads),
          kThreads, stream};
}

__device__ SegmentRange rangeOfGrid(const EmbeddingTask& task) {
  return {0, task.count, threadInGrid(), threadsInGrid()};
}

__global__ __launch_bounds__(kThreads) void packRowsKernel(CAR_PARAMETER Group group,
                                                           CAR_PARAMETER EmbeddingTask task,
                                                           Vector* segments, IndexChecksum* own) {
  IndexChecker checker(group);
  packSegments(task, rangeOfGrid(task), checker,
               [&](uint32_t i, Vector value) { segments[i] = value; });
  checker.addDigestTo(own);
}

__global__ __launch_bounds__(kThreads) void unpackRowsKernel(CAR_PARAMETER EmbeddingTask task,
                                                             const Vector* segments) {
  unpackSegments(task, rangeOfGrid(task), [&](bool wanted, uint32_t i, Vector otherwise) {
    return wanted ? segments[i] : otherwise;
  });
}

}  // namespace

void packRows(const Group& group, const EmbeddingTask& task, std::byte* segments,
              IndexChecksum* own, Stream stream) {
  if (group.worldSize > 1) {
    checkCuda(cudaMemsetAsync(segments, 0, task.wireBytes(), stream), "clearing a lookup's rows");
  }
  launch<packRowsKernel>(covering(task, stream), group, task, reinterpret_cast<Vector*>(segments),
                         own);
}

void unpackRows(const EmbeddingTask& task, const std::byte* segments, Stream stream) {
  launch<unpackRowsKernel>(covering(task, stream), task, reinterpret_cast<const Vector*>(segments));
}

}  // namespace car
