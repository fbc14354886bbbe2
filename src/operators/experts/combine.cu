// The step that only combines the experts.

#include "compute/launch.cuh"
#include "device/pdl.cuh"
#include "operators/experts/expert_source.cuh"

namespace car {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMostBlocks = 1 << 16;

// A block takes some vectors of one token.
template <class T>
__global__ __launch_bounds__(kThreads) void combineInWarpsKernel(CAR_PARAMETER Group group,
                                                                 CAR_PARAMETER FlatExperts experts,
                                                                 Vector* output) {
  const int64_t vectors = experts.width / (kVectorBytes / sizeof(T));
  const int64_t vectorInRow = (blockIdx.y * kThreads) + threadIdx.x;
  ExpertWarp<T> warp(group, experts);
  warp.guessAt(vectorInRow < vectors, blockIdx.x, vectorInRow);
  pdlWait();
  pdlLaunchDependents();
  warp.start();
  const Vector sums = warp.finish();
  if (vectorInRow < vectors) {
    output[(blockIdx.x * vectors) + vectorInRow] = sums;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void combineSinglyKernel(CAR_PARAMETER Group group,
                                                                CAR_PARAMETER FlatExperts experts,
                                                                Packed<T, 1>* output) {
  using Element = Packed<T, 1>;
  const auto* outputs = reinterpret_cast<const Element*>(experts.outputs);
  const auto* shared = reinterpret_cast<const Element*>(experts.shared);
  for (int64_t i = threadInGrid(); i < experts.tokens * experts.width; i += threadsInGrid()) {
    const int64_t first = i / experts.width * experts.choices;
    const int64_t column = i % experts.width;
    Packed<Accumulator<T>, 1> sums{};
    for (int64_t position = first; position < first + experts.choices; ++position) {
      if (const int64_t row = experts.rowAt(position); experts.contains(row)) {
        addTerm(sums, experts.weights[position], outputs[(row * experts.rowStride) + column]);
      } else if (row != FlatExperts::kSkipped) {
        sums = spoiled<Accumulator<T>, 1>(group, experts, position, column == 0);
        break;
      }
    }
    output[i] = finished(experts, sums, shared != nullptr ? shared[i] : Element{});
  }
}

}  // namespace

void combineOnGpu(const Group& group, const FlatExperts& experts, std::byte* output,
                  Stream stream) {
  visitFloating(experts.dtype, [&]<class T>(T /*type*/) {
    if (suitWarps(experts)) {
      const dim3 blocks(experts.tokens, divideUp<uint32_t>(vectorsInRow(experts), kThreads));
      launch<combineInWarpsKernel<T>>({blocks, kThreads, stream, group.dependentLaunch}, group,
                                      experts, reinterpret_cast<Vector*>(output));
    } else {
      launch<combineSinglyKernel<T>>(
          Launch::covering(experts.tokens * experts.width, kThreads, kThreads, stream, kMostBlocks),
          group, experts, reinterpret_cast<Packed<T, 1>*>(output));
    }
  });
}

}  // namespace car
