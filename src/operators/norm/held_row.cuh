// A row of the unfused norm that one block holds in its registers, and so reads only once.
#pragma once

#include "device/pdl.cuh"
#include "operators/norm/norm_lanes.cuh"

namespace car {

inline constexpr int kRowThreads = 256;
inline constexpr int kRowWarps = kRowThreads / kWarp;

/// The unfused norm waits for no peer, so it lets the next kernel start after its own wait.
template <class Body>
__device__ __forceinline__ void forEachRowOfBlock(const FlatNorm& norm, const Body& body) {
  pdlWait();
  pdlLaunchDependents();
  for (int64_t row = blockIdx.x; row < norm.rows; row += gridDim.x) {
    body(row);
  }
}

inline Launch rowLaunch(const FlatNorm& norm, Stream stream) {
  constexpr int64_t kMostBlocks = 16384;
  Launch grid = Launch::covering(norm.rows, 1, kRowThreads, stream, kMostBlocks);
  grid.dependent = norm.startsEarly;
  return grid;
}

/// A thread has `kHeld` vectors. Those beyond the row's end are zeros.
template <class T, int kHeld>
class HeldRow {
 public:
  static constexpr int kLanes = Partial<T>::kLanes;

  using Pack = Packed<T, kLanes>;

  /// The whole block calls this. It adds the residual, and stores the sums.
  __device__ __forceinline__ HeldRow(const FlatNorm& norm, int64_t row)
      : norm_(norm), vectors_(static_cast<uint32_t>(norm.width) / kLanes), first_(row * vectors_) {
    const bool adds = norm.residual != nullptr;
    Pack residuals[kHeld];
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      sums_[n] = loadIf(exists(n), norm.sums, index(n));
      residuals[n] = loadIf(exists(n) && adds, norm.residual, index(n));
      weights_[n] = loadIf(exists(n), norm.weight, column(n));
    }
    const auto squares = generate<kHeld>([&](int n) {
      if (adds && exists(n)) {
        sums_[n] = added(sums_[n], residuals[n]);
        reinterpret_cast<Vector*>(norm.sums)[index(n)] = std::bit_cast<Vector>(sums_[n]);
      }
      return sumOfSquares(widened(sums_[n]));
    });
    inverse_ = norm.inFloat32.inverseRms(acrossRow(squares, Sum{}));
  }

  /// A thread's n-th vector has a `column` in its row, and an `index` among all vectors.
  __device__ static uint32_t column(int n) { return (n * kRowThreads) + threadIdx.x; }
  __device__ int64_t index(int n) const { return first_ + column(n); }
  __device__ bool exists(int n) const { return column(n) < vectors_; }

  __device__ __forceinline__ Packed<float, kLanes> valuesAt(int n) const {
    return normalized(widened(sums_[n]), inverse_,
                      gainsOf(weights_[n], norm_.inFloat32.weightOffset));
  }

  /// Combines a value for each vector, in the order of format/norm.h. The whole block calls this.
  template <class Combine>
  __device__ __forceinline__ static float acrossRow(const Packed<float, kHeld>& values,
                                                    const Combine& combine) {
    static_assert(kHeld * kRowWarps <= kWarp);
    __shared__ float segments[kWarp];
    const float ofWarp = eachAcrossWarp(values, combine);
    const uint32_t lane = laneInWarp();
    __syncthreads();
    if (lane < uint32_t{kHeld}) {
      segments[(lane * kRowWarps) + (threadIdx.x / kWarp)] = ofWarp;
    }
    __syncthreads();
    return acrossWarp(lane < uint32_t{kHeld * kRowWarps} ? segments[lane] : 0, combine);
  }

 private:
  __device__ __forceinline__ static Pack loadIf(bool wanted, const std::byte* tensor, int64_t at) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): a null tensor is never wanted.
    return std::bit_cast<Pack>(loadNowIf(wanted, reinterpret_cast<const Vector*>(tensor) + at));
  }

  const FlatNorm& norm_;
  uint32_t vectors_;
  int64_t first_;
  Pack sums_[kHeld];
  Pack weights_[kHeld];
  float inverse_;
};

/// Calls `body.template operator()<T, kHeld>()`, and returns true, if a block can hold a row.
template <class Body>
bool withHeldRows(const FlatNorm& norm, const Body& body) {
  return visit(norm.dtype, [&]<class T>(T /*type*/) {
    if constexpr (sizeof(T) == 2) {
      if (canHoldRows(norm)) {
        norm.width <= FlatNorm::kWidestHeldRow / 2 ? body.template operator()<T, 2>()
                                                   : body.template operator()<T, 4>();
        return true;
      }
    }
    return false;
  });
}

}  // namespace car
