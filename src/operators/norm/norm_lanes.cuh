// A norm's arithmetic on the neighbouring elements that one thread holds.
#pragma once

#include "compute/launch.cuh"
#include "compute/vector.cuh"
#include "format/norm.h"
#include "operators/norm/norm_kernels.h"

namespace car {

struct Sum {
  template <class A>
  __device__ A operator()(A left, A right) const {
    return left + right;
  }
};

/// Returns the larger of two magnitudes. A NaN is the largest.
struct Largest {
  __device__ float operator()(float left, float right) const {
    return std::bit_cast<float>(max(std::bit_cast<uint32_t>(left), std::bit_cast<uint32_t>(right)));
  }
};

/// Combines a thread's values pairwise, in the order that format/norm.h gives.
template <class A, int kCount, class Combine>
__device__ __forceinline__ A inPairs(Packed<A, kCount> values, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * distance) {
      values[i] = combine(values[i], values[i + distance]);
    }
  }
  return values[0];
}

/// Combines pairwise across each `threads` neighbours, a power of two. The whole warp calls this.
template <class A, class Combine>
__device__ __forceinline__ A acrossWarp(A value, const Combine& combine, int threads = kWarp) {
  for (int distance = 1; distance < threads; distance *= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// Does `acrossWarp` for each value. The shuffles of different values overlap.
template <int kCount, class Combine>
__device__ __forceinline__ Packed<float, kCount> allAcrossWarp(Packed<float, kCount> values,
                                                               const Combine& combine,
                                                               uint32_t threads) {
#pragma unroll 1
  for (uint32_t distance = 1; distance < threads; distance *= 2) {
    values = generate<kCount>([&](int n) {
      return combine(values[n], __shfl_xor_sync(~0U, values[n], static_cast<int>(distance)));
    });
  }
  return values;
}

/// Does `acrossWarp` for all the values at once, in far fewer shuffles. Lane i gets the result for
/// value i modulo kCount, which is a power of two.
template <int kCount, class Combine>
__device__ __forceinline__ float eachAcrossWarp(Packed<float, kCount> values,
                                                const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const bool upper = (laneInWarp() & distance) != 0;
#pragma unroll
    for (int n = 0; n < kCount; n += 2 * distance) {
      const float first = values[n];
      const float second = values[(n + distance) % kCount];
      values[n] =
          combine(upper ? second : first, __shfl_xor_sync(~0U, upper ? first : second, distance));
    }
  }
  return values[0];
}

template <class A, int kLanes>
__device__ __forceinline__ A sumOfSquares(const Packed<A, kLanes>& sums) {
  return inPairs(generate<kLanes>([&](int i) { return sums[i] * sums[i]; }), Sum{});
}

template <class A, class W, int kLanes>
__device__ __forceinline__ auto gainsOf(const Packed<W, kLanes>& weight, A offset) {
  const auto values = widened(weight);
  return generate<kLanes>([&](int i) { return static_cast<A>(values[i]) + offset; });
}

template <class A, int kLanes>
__device__ __forceinline__ auto normalized(const Packed<A, kLanes>& sums, A inverse,
                                           const Packed<A, kLanes>& gains) {
  return generate<kLanes>([&](int i) { return sums[i] * inverse * gains[i]; });
}

template <class A, int kLanes>
__device__ __forceinline__ float largestMagnitude(const Packed<A, kLanes>& values) {
  const auto magnitude = [&](int i) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(values[i])) &
                                0x7fffffffU);
  };
  return inPairs(generate<kLanes>(magnitude), Largest{});
}

template <class A, int kLanes>
__device__ __forceinline__ Packed<uint8_t, kLanes> float8CodesOf(const Packed<A, kLanes>& values,
                                                                 float factor) {
  const auto at = [&](int i) { return static_cast<float>(values[i]); };
#if __CUDA_ARCH__ >= 890
  if constexpr (kLanes % 4 == 0) {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({at(i) * factor, at(i + 1) * factor}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    return std::bit_cast<Packed<uint8_t, kLanes>>(
        generate<kLanes / 4>([&](int i) { return pair(4 * i) | pair((4 * i) + 2) << 16; }));
  }
#endif
  return generate<kLanes>([&](int i) { return float8CodeOf(at(i), factor); });
}

}  // namespace car
