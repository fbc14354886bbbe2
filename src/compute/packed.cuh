// Neighbouring elements in one thread's registers, and their conversions.
//
// Elements of 16 bits are converted in pairs. One by one, taking words apart and putting them
// together would cost more than all the arithmetic.
#pragma once

#include <numeric>

#include "format/element.h"

namespace car {

template <class T, int kLanes>
inline constexpr bool kInPairs = sizeof(T) == 2 && kLanes % 2 == 0;

/// The elements that one access moves. With kInPairs, each entry of the array holds two of them.
template <class T, int kLanes>
struct alignas(std::gcd(sizeof(T) * kLanes, kVectorBytes)) Packed
    : std::conditional_t<kInPairs<T, kLanes>, std::array<uint32_t, (kLanes + 1) / 2>,
                         std::array<T, kLanes>> {};

template <int kCount, class Make>
__device__ __forceinline__ auto generate(const Make& make) {
  Packed<decltype(make(0)), kCount> made;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    made[i] = make(i);
  }
  return made;
}

/// std::bit_cast refuses CUDA's pairs of halves, although they are nothing but their bits.
template <class To, class From>
__device__ __forceinline__ To pairCast(const From& from) {
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(uint32_t));
  return to;
}

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;

template <class T, int kLanes>
__device__ __forceinline__ Packed<Accumulator<T>, kLanes> widened(const Packed<T, kLanes>& values) {
  if constexpr (kInPairs<T, kLanes>) {
    return generate<kLanes>([&](int i) {
      const uint32_t word = values[i / 2];
      if constexpr (std::is_same_v<T, BFloat16>) {
        return std::bit_cast<float>(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
      } else {
        const auto pair = pairCast<__half2>(word);
        return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
      }
    });
  } else {
    return generate<kLanes>([&](int i) { return widen(values[i]); });
  }
}

template <class T, int kLanes>
__device__ __forceinline__ Packed<T, kLanes> narrowed(
    const Packed<Accumulator<T>, kLanes>& values) {
  if constexpr (kInPairs<T, kLanes>) {
    return std::bit_cast<Packed<T, kLanes>>(generate<kLanes / 2>([&](int i) {
      const float2 pair{values[2 * i], values[(2 * i) + 1]};
      if constexpr (std::is_same_v<T, BFloat16>) {
        return pairCast<uint32_t>(__float22bfloat162_rn(pair));
      } else {
        return pairCast<uint32_t>(__float22half2_rn(pair));
      }
    }));
  } else {
    return generate<kLanes>([&](int i) { return narrow<T>(values[i]); });
  }
}

/// Returns the rounded sums. Float32 has over twice the digits of a 16-bit type, so adding in
/// float32 first would change no bit.
template <class T, int kLanes>
__device__ __forceinline__ Packed<T, kLanes> added(const Packed<T, kLanes>& left,
                                                   const Packed<T, kLanes>& right) {
  if constexpr (kInPairs<T, kLanes>) {
    return std::bit_cast<Packed<T, kLanes>>(generate<kLanes / 2>([&](int i) {
      return pairCast<uint32_t>(
          __hadd2(pairCast<PairOf<T>>(left[i]), pairCast<PairOf<T>>(right[i])));
    }));
  } else {
    return generate<kLanes>([&](int i) { return narrow<T>(widen(left[i]) + widen(right[i])); });
  }
}

}  // namespace car
