// Bytes that lie in evenly spaced rows: a part of a dense tensor, along any dimension.
#pragma once

#include <algorithm>
#include <limits>

#include "format/dtype.h"
#include "format/layout.h"

namespace car {

struct PitchedSpan {
  static bool describes(const Layout& part) {
    return part.count == 0 || part.dims == 1 || (part.dims == 2 && part.strides[0] == 1);
  }

  /// Returns the span of a part for which `describes` is true.
  static PitchedSpan of(const Layout& part) {
    const size_t width = elementBytes(part.dtype);
    const size_t size = part.count * width;
    if (part.count == 0 || (part.dims == 1 && part.strides[0] == 1)) {
      return {part.data, size};
    }
    return {part.data, size, part.dims == 1 ? width : part.sizes[0] * width,
            part.strides[part.dims - 1] * width};
  }

  PitchedSpan() = default;

  PitchedSpan(std::byte* first, size_t size) : PitchedSpan(first, size, size, 0) {}

  PitchedSpan(std::byte* first, size_t size, size_t inRow, size_t stride)
      : data(first), bytes(size), rowBytes(inRow), rowStride(stride) {
    constexpr size_t kMost = std::numeric_limits<uint32_t>::max();
    const size_t edges = reinterpret_cast<uintptr_t>(first) | (inRow < size ? inRow | stride : 0);
    alignedVectors = edges % kVectorBytes == 0 ? std::min(size / kVectorBytes, kMost) : 0;
    rowVectors = std::min(inRow / kVectorBytes, kMost);
  }

  /// Returns the number of vectors, of which the last may be cut short.
  CAR_INLINE uint32_t vectors() const { return divideUp(bytes, kVectorBytes); }

  std::byte* data = nullptr;
  size_t bytes = 0;
  size_t rowBytes = 0;
  size_t rowStride = 0;
  /// This many vectors, from the first on, are whole, aligned and within a row.
  uint32_t alignedVectors = 0;
  uint32_t rowVectors = 0;
};

}  // namespace car
