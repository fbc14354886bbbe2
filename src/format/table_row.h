// The layout of a table's row and the decoding of its values, for both host and device.
#pragma once

#include <cmath>

#include "car/tables.h"
#include "format/element.h"

namespace car {

/// Reads a value from an address of any alignment.
template <class T>
CAR_INLINE T loadAt(const std::byte* address) {
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

struct RowScale {
  CAR_INLINE float valueOf(float code) const { return fmaf(code, scale, bias); }

  float scale;
  float bias;
};

/// A quantized row has a scale, a bias and its codes, of which the first is in a byte's low bits.
struct RowFormat {
  /// Returns the bits in one code, or 0 for a dense row.
  CAR_INLINE int bits() const {
    return format == TableFormat::kDense ? 0 : 8 >> ((static_cast<int>(format) - 1) % 3);
  }

  CAR_INLINE bool scaleComesFirst() const { return format >= TableFormat::kTbe8; }
  CAR_INLINE int64_t scaleBytes() const { return format == TableFormat::kFused8 ? 8 : 4; }
  CAR_INLINE int64_t codeBytes() const { return divideUp<int64_t>(dim * bits(), 8); }

  /// Returns the size in bytes of the elements that the table is stored in.
  CAR_INLINE size_t width() const { return bits() == 0 ? elementBytes(dtype) : 1; }

  CAR_INLINE int bitsInColumn() const {
    return bits() > 0 ? bits() : 8 * static_cast<int>(width());
  }

  /// Returns the size of a row without any padding.
  CAR_INLINE size_t bytes() const {
    return bits() == 0 ? dim * width() : codeBytes() + scaleBytes();
  }

  /// These two offsets are in bytes from the row's start. A dense row's elements are its codes.
  CAR_INLINE int64_t codesAt() const { return scaleComesFirst() ? scaleBytes() : 0; }
  CAR_INLINE int64_t scaleAt() const { return scaleComesFirst() ? 0 : codeBytes(); }

  CAR_INLINE const uint8_t* codesOf(const std::byte* row) const {
    return reinterpret_cast<const uint8_t*>(row) + codesAt();
  }

  CAR_INLINE RowScale scaleOf(const std::byte* row) const { return scaleIn(row + scaleAt()); }

  CAR_INLINE RowScale scaleIn(const std::byte* pair) const {
    if (format == TableFormat::kFused8) {
      return loadAt<RowScale>(pair);
    }
    return {widen(loadAt<Float16>(pair)), widen(loadAt<Float16>(pair + sizeof(Float16)))};
  }

  TableFormat format;
  /// The dtype is that of the values, which is float32 for a quantized row.
  DType dtype;
  int64_t dim;
};

/// A rank's shard of a table, after its arguments have been checked.
struct Table {
  RowFormat row;
  const std::byte* data;
  /// Both strides are in bytes.
  int64_t rowStride;
  int64_t columnStride;
  /// This rank has the rows from `begin` up to `end`. The whole table has `rows`.
  int64_t begin;
  int64_t end;
  int64_t rows;

  CAR_INLINE bool contains(int64_t index) const {
    return static_cast<uint64_t>(index) < static_cast<uint64_t>(rows);
  }

  CAR_INLINE bool owns(int64_t index) const {
    return static_cast<uint64_t>(index) - begin < static_cast<uint64_t>(end - begin);
  }

  CAR_INLINE bool isStrided() const {
    const auto width = static_cast<int64_t>(row.width());
    return columnStride != width;
  }

  CAR_INLINE const std::byte* rowAt(int64_t index) const {
    return data + ((index - begin) * rowStride);
  }
};

}  // namespace car
