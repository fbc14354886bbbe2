// The mapping from a run-time dtype to its C++ type and its properties.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>

#include "car/types.h"
#include "format/numeric.h"

namespace car {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

/// These dtypes can be reduced.
inline constexpr std::array kDTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                    DType::kFloat64, DType::kInt32,   DType::kInt64};

/// Calls `visitor(T{})` with the type that stores `dtype`.
template <class Visitor>
decltype(auto) visit(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::kFloat32:
      return visitor(float{});
    case DType::kFloat16:
      return visitor(Float16{});
    case DType::kBFloat16:
      return visitor(BFloat16{});
    case DType::kFloat64:
      return visitor(double{});
    case DType::kInt32:
      return visitor(int32_t{});
    case DType::kInt64:
      return visitor(int64_t{});
    case DType::kByte:
      break;
  }
  throw std::invalid_argument("dtype is no car::DType that has arithmetic");
}

/// Returns the size of an element. Device code must not pass kByte.
CAR_INLINE size_t elementBytes(DType dtype) {
#ifdef __CUDA_ARCH__
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) {
    return 2;
  }
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
#else
  return dtype == DType::kByte ? 1 : visit(dtype, [](auto element) { return sizeof(element); });
#endif
}

/// Calls `visitor(T{})` with the unsigned integer as wide as `dtype`, for code that only moves it.
template <class Visitor>
void visitBits(DType dtype, const Visitor& visitor) {
  const size_t bytes = elementBytes(dtype);
  if (bytes == sizeof(uint8_t)) {
    visitor(uint8_t{});
  } else if (bytes == sizeof(uint16_t)) {
    visitor(uint16_t{});
  } else if (bytes == sizeof(uint32_t)) {
    visitor(uint32_t{});
  } else {
    visitor(uint64_t{});
  }
}

/// Works like `visit`, but takes only a floating dtype. A kernel may call it too.
template <class Visitor>
CAR_INLINE void visitFloating(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kBFloat16) {
    visitor(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    visitor(Float16{});
  } else if (dtype == DType::kFloat32) {
    visitor(float{});
  } else {
    visitor(double{});
  }
}

CAR_INLINE constexpr bool isExtremum(ReduceOp op) {
  return op == ReduceOp::kMax || op == ReduceOp::kMin;
}

constexpr bool isFloating(DType dtype) {
  return dtype <= DType::kFloat64;
}

/// Returns the bits that fill a failed call's output: all ones, which is NaN, or 0 for integers.
CAR_INLINE constexpr uint64_t poisonFor(DType dtype) {
  return dtype == DType::kInt32 || dtype == DType::kInt64 ? 0 : ~uint64_t{0};
}

/// This form also takes a tensor of bytes, which is filled with `bytePoison`.
CAR_INLINE constexpr uint64_t poisonFor(DType dtype, uint8_t bytePoison) {
  return dtype == DType::kByte ? bytePoison * uint64_t{0x0101010101010101} : poisonFor(dtype);
}

/// Calls `visitor(A{})` with the type that a floating dtype is summed in.
template <class Visitor>
void visitWide(DType dtype, const Visitor& visitor) {
  dtype == DType::kFloat64 ? visitor(double{}) : visitor(float{});
}

}  // namespace car
