// Reads a table's rows at any alignment and with any strides.
#pragma once

#include "compute/vector.cuh"
#include "format/table_row.h"

namespace car {

__device__ __noinline__ inline Vector gatherRowBytes(const std::byte* row, int64_t offset,
                                                     int count, int64_t width,
                                                     int64_t columnStride) {
  if (columnStride == width && (reinterpret_cast<uintptr_t>(row + offset) | count) % 4 == 0) {
    std::array<uint32_t, 4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = 4 * i < count ? reinterpret_cast<const uint32_t*>(row + offset)[i] : 0;
    }
    return std::bit_cast<Vector>(words);
  }
  const int shift = __ffs(static_cast<int>(width)) - 1;
  Vector value{};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const int64_t at = offset + i;
    const auto bits =
        static_cast<uint64_t>(row[((at >> shift) * columnStride) + (at & (width - 1))])
        << (i % 8 * 8);
    value.low |= i < 8 ? bits : 0;
    value.high |= i < 8 ? 0 : bits;
  }
  return value;
}

/// Reads up to 16 bytes of one of this rank's rows, as if the row were dense, and pads with zeros.
__device__ __forceinline__ Vector readRow(const Table& table, int64_t index, int64_t offset,
                                          int count) {
  const std::byte* row = table.rowAt(index);
  if (count == int{kVectorBytes} && !table.isStrided() && isAligned(row + offset)) [[likely]] {
    return *reinterpret_cast<const Vector*>(row + offset);
  }
  return gatherRowBytes(row, offset, count, static_cast<int64_t>(table.row.width()),
                        table.columnStride);
}

/// Returns the scale of a quantized row, at the start of the vector.
__device__ __forceinline__ Vector readScale(const Table& table, int64_t index) {
  return readRow(table, index, table.row.scaleAt(), static_cast<int>(table.row.scaleBytes()));
}

__device__ __forceinline__ RowScale scaleFrom(const RowFormat& format, uint64_t bits) {
  return format.scaleIn(reinterpret_cast<const std::byte*>(&bits));
}

}  // namespace car
