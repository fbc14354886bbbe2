// Reads and writes a PitchedSpan as a sequence of vectors.
#pragma once

#include "device/vector.cuh"
#include "format/pitched_span.h"

namespace car {

__device__ inline Vector* alignedVectorOf(const PitchedSpan& span, uint32_t index) {
  if (index < span.rowVectors) {
    return reinterpret_cast<Vector*>(span.data) + index;
  }
  return reinterpret_cast<Vector*>(span.data + (index / span.rowVectors * span.rowStride)) +
         (index % span.rowVectors);
}

/// Calls `body(place in the vector, byte)` for each byte of vector `index` that is in the span.
template <class Body>
__device__ __forceinline__ void forEachByte(const PitchedSpan& span, uint32_t index,
                                            const Body& body) {
  const size_t first = index * kVectorBytes;
  const auto count = static_cast<uint32_t>(std::min(span.bytes - first, size_t{kVectorBytes}));
  auto* row = reinterpret_cast<uint8_t*>(span.data) + (first / span.rowBytes * span.rowStride);
  size_t column = first % span.rowBytes;
#pragma unroll 1
  for (uint32_t place = 0; place < count; ++place) {
    body(place, row[column]);
    if (++column == span.rowBytes) {
      row += span.rowStride;
      column = 0;
    }
  }
}

__device__ __noinline__ inline Vector loadBytes(const PitchedSpan& span, uint32_t index) {
  Vector value{};
  forEachByte(span, index, [&](uint32_t place, uint8_t byte) {
    const uint64_t bits = uint64_t{byte} << (place % 8 * 8);
    value.low |= place < 8 ? bits : 0;
    value.high |= place < 8 ? 0 : bits;
  });
  return value;
}

__device__ __noinline__ inline void storeBytes(const PitchedSpan& span, uint32_t index,
                                               Vector value) {
  forEachByte(span, index, [&](uint32_t place, uint8_t& byte) {
    byte = (place < 8 ? value.low : value.high) >> (place % 8 * 8);
  });
}

/// Bytes beyond the span's end are read as zeros.
__device__ inline Vector loadFrom(const PitchedSpan& span, uint32_t index) {
  if (index < span.alignedVectors) {
    return *alignedVectorOf(span, index);
  }
  return index < span.vectors() ? loadBytes(span, index) : Vector{};
}

/// Bytes beyond the span's end are dropped.
__device__ inline void storeTo(const PitchedSpan& span, uint32_t index, Vector value) {
  if (index < span.alignedVectors) {
    *alignedVectorOf(span, index) = value;
  } else if (index < span.vectors()) {
    storeBytes(span, index, value);
  }
}

}  // namespace car
