#include "compute/cuda_compute.h"

#include "compute/launch.cuh"
#include "compute/vector.cuh"

namespace car {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kMostBlocks = 2048;
// Nearly always the poison kernel only looks at a flag, and a small grid does that sooner.
constexpr int64_t kMaxPoisonBlocks = 32;

Launch covering(int64_t items, Stream stream, int64_t maxBlocks = kMostBlocks) {
  return Launch::covering(items, kThreads, kThreads, stream, maxBlocks);
}

template <class Bits>
__global__ void packKernel(CAR_PARAMETER Layout from, int64_t begin, int64_t count, std::byte* to) {
  for (int64_t i = threadInGrid(); i < count; i += threadsInGrid()) {
    reinterpret_cast<Bits*>(to)[i] = from.read<Bits>(from.offsetOf(begin + i));
  }
}

template <class Bits>
__global__ void unpackKernel(const std::byte* from, CAR_PARAMETER Layout to, int64_t begin,
                             int64_t count) {
  for (int64_t i = threadInGrid(); i < count; i += threadsInGrid()) {
    to.write(to.offsetOf(begin + i), reinterpret_cast<const Bits*>(from)[i]);
  }
}

template <class Bits>
__global__ void poisonKernel(const uint64_t* failed, CAR_PARAMETER Layout tensor) {
  if (*failed == 0) {
    return;
  }
  for (int64_t i = threadInGrid(); i < tensor.count; i += threadsInGrid()) {
    tensor.write(tensor.offsetOf(i), static_cast<Bits>(poisonFor(tensor.dtype, tensor.bytePoison)));
  }
}

template <class T>
__global__ void reduceKernel(const std::byte* first, ptrdiff_t spacing, int sources,
                             std::byte* result, uint32_t bytes, Reduction reduction) {
  const LocalSpan output(result, bytes);
  for (uint32_t i = threadInGrid(); i < output.vectors(); i += threadsInGrid()) {
    Partial<T> partial(LocalSpan(first, bytes).load(i));
    for (int source = 1; source < sources; ++source) {
      partial.combine(LocalSpan(first + (source * spacing), bytes).load(i), reduction.op);
    }
    output.store(i, partial.finish(reduction, sources, i));
  }
}

}  // namespace

void CudaCompute::pack(const Layout& from, int64_t begin, int64_t count, std::byte* to) {
  visitBits(from.dtype, [&]<class Bits>(Bits /*type*/) {
    launch<packKernel<Bits>>(covering(count, stream_), from, begin, count, to);
  });
}

void CudaCompute::unpack(const std::byte* from, const Layout& to, int64_t begin, int64_t count) {
  visitBits(to.dtype, [&]<class Bits>(Bits /*type*/) {
    launch<unpackKernel<Bits>>(covering(count, stream_), from, to, begin, count);
  });
}

void CudaCompute::reduce(std::span<const std::byte* const> sources, std::byte* output,
                         int64_t count, const Reduction& reduction) {
  const ptrdiff_t spacing = sources.size() > 1 ? sources[1] - sources[0] : 0;
  visit(reduction.dtype, [&]<class T>(T /*type*/) {
    const size_t bytes = count * sizeof(T);
    launch<reduceKernel<T>>(covering(divideUp(bytes, kVectorBytes), stream_), sources[0], spacing,
                            sources.size(), output, bytes, reduction);
  });
}

void CudaCompute::poisonIf(const uint64_t* failed, const Layout& tensor) {
  visitBits(tensor.dtype, [&]<class Bits>(Bits /*type*/) {
    launch<poisonKernel<Bits>>(covering(tensor.count, stream_, kMaxPoisonBlocks), failed, tensor);
  });
}

}  // namespace car
