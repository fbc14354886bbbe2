// The GPU's local steps on codes. Each warp takes one frame.

#include "compute/cuda_compute.h"
#include "compute/frame.cuh"
#include "compute/launch.cuh"

namespace car {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

template <class Block>
using Frames = CodedFrames<Block, kWarps>;

Launch covering(int64_t count, Stream stream) {
  return Launch::covering(count, kWarps * kFrameElements, kThreads, stream);
}

__device__ uint32_t frameOfWarp() {
  return threadInGrid() / kWarp;
}

// The fragment may include vectors of the next frame, which nothing looks at.
template <class Block>
__device__ typename Frames<Block>::Fragment loadCodes(const LocalSpan& codes) {
  constexpr int kVectors = Frames<Block>::kVectors;
  return codes.loadRun<divideUp(kVectors, kWarp)>((frameOfWarp() * kVectors) + laneInWarp(), kWarp);
}

template <class Block>
__device__ void storeCodes(const LocalSpan& codes,
                           const typename Frames<Block>::Fragment& fragment) {
  forEachVector<Frames<Block>::kVectors>([&](int k, uint32_t inFrame, bool exists) {
    const uint32_t i = (frameOfWarp() * Frames<Block>::kVectors) + inFrame;
    if (exists && i < codes.vectors()) {
      codes.store(i, fragment[k]);
    }
  });
}

template <class Block>
__global__ __launch_bounds__(kThreads, 8) void encodeKernel(LocalSpan input, DType dtype,
                                                            LocalSpan codes) {
  storeCodes<Block>(codes, Frames<Block>::encode(input, dtype, frameOfWarp()));
}

template <class Block, class A>
__global__ __launch_bounds__(kThreads) void reduceCodesKernel(const std::byte* first,
                                                              ptrdiff_t spacing, int sources,
                                                              std::byte* codes, uint32_t bytes,
                                                              ReduceOp op) {
  typename Frames<Block>::template Sum<A> sum;
  for (int source = 0; source < sources; ++source) {
    sum.plus(loadCodes<Block>({first + (source * spacing), bytes}));
  }
  storeCodes<Block>({codes, bytes}, sum.finish(op, sources));
}

template <class Block>
__global__ __launch_bounds__(kThreads, 12) void decodeKernel(LocalSpan codes, LocalSpan output,
                                                             DType dtype, Bias bias) {
  Frames<Block>::decode(loadCodes<Block>(codes), output, dtype, bias, frameOfWarp());
}

}  // namespace

void CudaCompute::encode(Codec codec, DType dtype, const std::byte* input, std::byte* codes,
                         int64_t count) {
  visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    launch<encodeKernel<Block>>(covering(count, stream_),
                                LocalSpan(input, count * elementBytes(dtype)), dtype,
                                LocalSpan(codes, codeBytes(codec, count)));
  });
}

void CudaCompute::reduceCodes(Codec codec, std::span<const std::byte* const> sources,
                              std::byte* codes, int64_t count, const Reduction& reduction) {
  const ptrdiff_t spacing = sources.size() > 1 ? sources[1] - sources[0] : 0;
  visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    visitWide(reduction.dtype, [&]<class A>(A /*type*/) {
      launch<reduceCodesKernel<Block, A>>(covering(count, stream_), sources[0], spacing,
                                          sources.size(), codes, codeBytes(codec, count),
                                          reduction.op);
    });
  });
}

void CudaCompute::decode(Codec codec, DType dtype, const std::byte* codes, std::byte* output,
                         int64_t count, const Bias& bias) {
  visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    launch<decodeKernel<Block>>(covering(count, stream_), LocalSpan(codes, codeBytes(codec, count)),
                                LocalSpan(output, count * elementBytes(dtype)), dtype, bias);
  });
}

}  // namespace car
