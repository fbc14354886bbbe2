// The arithmetic of a reduction, for both host and device. Elements widen to an accumulator,
// combine in rank order, and narrow once. Host code must run with subnormals switched on.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

#include "format/dtype.h"

namespace car {

template <class T>
using Accumulator = std::conditional_t<sizeof(T) == 2, float, T>;

template <class T>
CAR_INLINE T widen(T value) {
  return value;
}

CAR_INLINE float widen(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

CAR_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t shifted = (value.bits & 0x7fffU) << 13;
  // The product corrects the exponent's bias, for subnormals too.
  const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  return std::bit_cast<float>(sign | (shifted >= (0x7c00U << 13) ? shifted | 0x7f800000U : finite));
#endif
}

/// Drops the low `kDropped` bits, rounding to the nearest with ties to even.
template <int kDropped>
CAR_INLINE uint32_t roundOff(uint32_t bits) {
  return (bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U)) >> kDropped;
}

template <class T>
CAR_INLINE T narrow(Accumulator<T> value) {
  return value;
}

template <>
CAR_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fffU : roundOff<16>(bits))};
#endif
}

template <>
CAR_INLINE Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  // A NaN loses its sign, as on a GPU, so that both give the same codes.
  const bool isNan = magnitude > 0x7f800000U;
  uint32_t result = 0;
  if (isNan) {
    result = 0x7fffU;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
    result = 0x7c00U;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    result = roundOff<13>(magnitude - (112U << 23));
  } else {
    // Floats in [0.5, 1) are 2^-24 apart, as float16 subnormals are, so the sum does the rounding.
    result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
             std::bit_cast<uint32_t>(0.5F);
  }
  return {static_cast<uint16_t>((isNan ? 0 : (bits >> 16) & 0x8000U) | result)};
#endif
}

/// Rounds a float32 or a float64 to any floating type.
template <class T, class A>
CAR_INLINE T rounded(A value) {
  return narrow<T>(static_cast<Accumulator<T>>(value));
}

inline constexpr float kLargestFloat8 = 448;

/// Rounds to the nearest e4m3fn, with ties to even, and saturates. The value must not be NaN.
CAR_INLINE uint8_t toFloat8(float value) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude =
      std::min(bits & 0x7fffffffU, std::bit_cast<uint32_t>(float{kLargestFloat8}));
  // Floats from 2^14 on are 2^-9 apart, as e4m3fn's subnormals are.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) -
                             std::bit_cast<uint32_t>(0x1p14F);
  const uint32_t normal = roundOff<20>(magnitude - (120U << 23));
  return static_cast<uint8_t>(((bits >> 24) & 0x80U) |
                              (magnitude < std::bit_cast<uint32_t>(0x1p-6F) ? subnormal : normal));
#endif
}

CAR_INLINE float fromFloat8(uint8_t code) {
#if __CUDA_ARCH__ >= 890
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
#else
  const uint32_t magnitude = code & 0x7fU;
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  const uint32_t normal = magnitude == 0x7fU ? 0x7fffffffU : (magnitude << 20) + (120U << 23);
  return std::bit_cast<float>(((code & 0x80U) << 24) | (magnitude < 8 ? subnormal : normal));
#endif
}

/// A sum of integers wraps around on overflow.
template <class A>
CAR_INLINE A add(A left, A right) {
  if constexpr (std::is_integral_v<A>) {
    using Unsigned = std::make_unsigned_t<A>;
    return static_cast<A>(static_cast<Unsigned>(left) + static_cast<Unsigned>(right));
  } else {
    return left + right;
  }
}

/// Returns the larger or the smaller value. NaN wins, and -0 is below +0.
template <class A>
CAR_INLINE A extremum(A left, A right, bool largest) {
  const A ordered = (left > right) == largest ? left : right;
  if constexpr (std::is_integral_v<A>) {
    return ordered;
  } else {
    using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
    const auto leftBits = std::bit_cast<Bits>(left);
    const auto rightBits = std::bit_cast<Bits>(right);
    // Equal values differ in the sign of zero at most.
    const auto tied = std::bit_cast<A>(largest ? leftBits & rightBits : leftBits | rightBits);
    const bool unordered = left != left || right != right;  // NOLINT(misc-redundant-expression)
    const A number = left == right ? tied : ordered;
    return unordered ? std::bit_cast<A>(~Bits{0} >> 1) : number;
  }
}

/// This must be a true division, since multiplying by the reciprocal gives other bits.
template <class A>
CAR_INLINE A average(A sum, int worldSize) {
  return sum / static_cast<A>(worldSize);
}

}  // namespace car
