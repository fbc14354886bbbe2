// The unfused norm, in which a block has a row. If it cannot hold that, it reads the row once for
// the squares, and again for the result.

#include "operators/norm/held_row.cuh"

namespace car {
namespace {

// A thread moves one pack of `kLanes` elements at a time.
template <class T, int kLanes>
class Row {
 public:
  using A = Accumulator<T>;
  using Pack = Packed<T, kLanes>;

  __device__ Row(const FlatNorm& norm, int64_t row)
      : norm_(norm), row_(row), packs_(norm.width / kLanes), first_(row * packs_) {}

  __device__ void normalize() {
    inverse_ = norm_.constants<A>().inverseRms(addResidual());
    if (norm_.codes == nullptr) {
      forEachPack([&](int64_t i) { inRow<Pack>(norm_.normed)[i] = narrowed<T>(valuesAt(i)); });
    } else if (norm_.blockSize < norm_.width) {
      quantizeBlocks();
    } else {
      // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): no block is longer than a row.
      const float scale = norm_.scalesRows() ? findScale() : *norm_.staticScale;
      forEachPack([&](int64_t i) { quantize(i, scale); });
    }
  }

 private:
  template <class P, class Byte>
  __device__ P* inRow(Byte* tensor) const {
    return reinterpret_cast<P*>(tensor) + first_;
  }

  template <class Body>
  __device__ __forceinline__ void forEachPack(const Body& body) const {
    for (int64_t i = threadIdx.x; i < packs_; i += kRowThreads) {
      body(i);
    }
  }

  // Returns the sum of the squares. Any thread may read the new sums afterwards.
  __device__ A addResidual() const {
    constexpr int kSegments = kSquaresInTree / kLanes / kWarp;
    __shared__ Packed<A, kSegments / kWarp> segments[kWarp];
    A total = 0;
    for (int64_t tree = 0; tree < packs_; tree += int64_t{kSegments} * kWarp) {
      __syncthreads();
      for (int segment = static_cast<int>(threadIdx.x / kWarp); segment < kSegments;
           segment += kRowWarps) {
        const int64_t begin = tree + (int64_t{segment} * kWarp);
        const A squares = begin < packs_ ? acrossWarp(squaresAt(begin + laneInWarp()), Sum{}) : 0;
        if (laneInWarp() == 0) {
          reinterpret_cast<A*>(segments)[segment] = squares;
        }
      }
      __syncthreads();
      total += acrossWarp(inPairs(segments[laneInWarp()], Sum{}), Sum{});
    }
    return total;
  }

  __device__ A squaresAt(int64_t i) const {
    if (i >= packs_) {
      return 0;
    }
    Pack sums = inRow<Pack>(norm_.sums)[i];
    if (norm_.residual != nullptr) {
      const Pack residual = inRow<const Pack>(norm_.residual)[i];
      sums = added(sums, residual);
      inRow<Pack>(norm_.sums)[i] = sums;
    }
    return sumOfSquares(widened(sums));
  }

  __device__ Packed<A, kLanes> valuesAt(int64_t i) const {
    const auto gains = [&]<class W>(W /*type*/) {
      const auto weight = reinterpret_cast<const Packed<W, kLanes>*>(norm_.weight)[i];
      return gainsOf(weight, norm_.constants<A>().weightOffset);
    };
    const Pack sums = inRow<Pack>(norm_.sums)[i];
    return normalized(widened(sums), inverse_, norm_.otherWeight ? gains(float{}) : gains(T{}));
  }

  __device__ void quantize(int64_t i, float scale) const {
    inRow<Packed<uint8_t, kLanes>>(norm_.codes)[i] =
        float8CodesOf(valuesAt(i), float8FactorFor(scale));
  }

  __device__ float findScale() const {
    __shared__ Packed<float, kRowWarps> ofWarps;
    float largest = 0;
    forEachPack([&](int64_t i) { largest = Largest{}(largest, largestMagnitude(valuesAt(i))); });
    largest = acrossWarp(largest, Largest{});
    if (laneInWarp() == 0) {
      ofWarps[static_cast<int>(threadIdx.x / kWarp)] = largest;
    }
    __syncthreads();
    const float scale = float8ScaleFor(inPairs(ofWarps, Largest{}));
    if (threadIdx.x == 0) {
      norm_.scales[row_] = scale;
    }
    return scale;
  }

  // Up to a warp of threads share a block of the row.
  __device__ void quantizeBlocks() const {
    const int64_t size = norm_.blockSize / kLanes;
    const int sharing = 1 << (31 - __clz(static_cast<int>(std::min<int64_t>(size, kWarp))));
    const auto member = static_cast<int>(threadIdx.x % sharing);
    for (int64_t first = 0; first * size < packs_; first += kRowThreads / sharing) {
      const int64_t block = first + (threadIdx.x / sharing);
      const int64_t end = std::min((block + 1) * size, packs_);
      float largest = 0;
      for (int64_t i = (block * size) + member; i < end; i += sharing) {
        largest = Largest{}(largest, largestMagnitude(valuesAt(i)));
      }
      const float scale = float8ScaleFor(acrossWarp(largest, Largest{}, sharing));
      for (int64_t i = (block * size) + member; i < end; i += sharing) {
        quantize(i, scale);
      }
      if (member == 0 && block * size < packs_) {
        norm_.scales[(row_ * norm_.scaleRowStride) + (block * norm_.scaleBlockStride)] = scale;
      }
    }
  }

  const FlatNorm& norm_;
  int64_t row_;
  int64_t packs_;
  int64_t first_;
  A inverse_ = 0;
};

__device__ void copyStaticScale(const FlatNorm& norm, const uint64_t* failed) {
  if (norm.staticScale != nullptr && threadInGrid() == 0) {
    *norm.scales = *failed == 0 ? *norm.staticScale : std::bit_cast<float>(~0U);
  }
}

template <class T, int kLanes>
__global__ __launch_bounds__(kRowThreads) void normKernel(CAR_PARAMETER FlatNorm norm,
                                                          const uint64_t* failed) {
  forEachRowOfBlock(norm, [&](int64_t row) { Row<T, kLanes>(norm, row).normalize(); });
  copyStaticScale(norm, failed);
}

template <class T, int kHeld>
__global__ __launch_bounds__(kRowThreads) void heldNormKernel(CAR_PARAMETER FlatNorm norm) {
  forEachRowOfBlock(norm, [&](int64_t row) {
    const HeldRow<T, kHeld> held(norm, row);
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      if (held.exists(n)) {
        reinterpret_cast<Vector*>(norm.normed)[held.index(n)] =
            std::bit_cast<Vector>(narrowed<T>(held.valuesAt(n)));
      }
    }
  });
}

template <class T, int kHeld>
__global__ __launch_bounds__(kRowThreads) void heldFp8Kernel(CAR_PARAMETER FlatNorm norm,
                                                             const uint64_t* failed) {
  using Held = HeldRow<T, kHeld>;
  const uint32_t sharing = static_cast<uint32_t>(norm.blockSize) / Held::kLanes;
  forEachRowOfBlock(norm, [&](int64_t row) {
    const Held held(norm, row);
    auto largest = generate<kHeld>(
        [&](int n) { return held.exists(n) ? largestMagnitude(held.valuesAt(n)) : 0; });
    if (norm.scalesRows()) {
      largest.fill(Held::acrossRow(largest, Largest{}));
    } else if (norm.staticScale == nullptr) {
      largest = allAcrossWarp(largest, Largest{}, sharing);
    }
#pragma unroll
    for (int n = 0; n < kHeld && held.exists(n); ++n) {
      const bool isFound = norm.staticScale == nullptr;
      const float scale = isFound ? float8ScaleFor(largest[n]) : *norm.staticScale;
      reinterpret_cast<uint64_t*>(norm.codes)[held.index(n)] =
          std::bit_cast<uint64_t>(float8CodesOf(held.valuesAt(n), float8FactorFor(scale)));
      if (const uint32_t block = Held::column(n) / sharing;
          isFound && block * sharing == Held::column(n)) {
        norm.scales[(row * norm.scaleRowStride) + (block * norm.scaleBlockStride)] = scale;
      }
    }
  });
  copyStaticScale(norm, failed);
}

}  // namespace

bool canHoldRows(const FlatNorm& norm) {
  constexpr int64_t kLanes = kVectorBytes / 2;
  static_assert(FlatNorm::kWidestHeldRow == 4 * kLanes * kRowThreads);
  return elementBytes(norm.dtype) == 2 && !norm.otherWeight && norm.width % kLanes == 0 &&
         norm.width <= FlatNorm::kWidestHeldRow && norm.hasBlocksWithinWarps();
}

void normalizeOnGpu(const Group& group, const FlatNorm& norm, Stream stream) {
  const Launch grid = rowLaunch(norm, stream);
  const uint64_t* failed = &group.state->failed;
  const bool isHeld = withHeldRows(norm, [&]<class T, int kHeld> {
    norm.blockSize == 0 ? launch<heldNormKernel<T, kHeld>>(grid, norm)
                        : launch<heldFp8Kernel<T, kHeld>>(grid, norm, failed);
  });
  if (isHeld) {
    return;
  }
  visit(norm.dtype, [&]<class T>(T /*type*/) {
    if constexpr (constexpr int kLanes = Partial<T>::kLanes; !std::is_integral_v<T>) {
      norm.width % kLanes == 0 && norm.blockSize % kLanes == 0
          ? launch<normKernel<T, kLanes>>(grid, norm, failed)
          : launch<normKernel<T, 1>>(grid, norm, failed);
    }
  });
}

}  // namespace car
