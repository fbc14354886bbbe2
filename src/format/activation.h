// The activation before a linear layer, for both host and device.
#pragma once

#include <cmath>

#include "format/element.h"

namespace car {

/// The result is rounded once. A GPU's exponential may differ from a CPU's in its last bits.
template <class T>
CAR_INLINE T siluMul(T gate, T value) {
  const auto wide = widen(gate);
  return narrow<T>(wide / (1 + std::exp(-wide)) * widen(value));
}

/// Each row holds `width` gates and then as many values. Strides are in elements.
struct GatedRows {
  template <class T>
  CAR_INLINE T activated(int64_t row, int64_t column) const {
    const T* gate = static_cast<const T*>(data) + (row * rowStride) + (column * columnStride);
    return siluMul(*gate, gate[width * columnStride]);
  }

  const void* data;
  DType dtype;
  int64_t rows;
  int64_t width;
  int64_t rowStride;
  int64_t columnStride;
};

}  // namespace car
