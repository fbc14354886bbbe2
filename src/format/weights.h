// The values of a linear layer's quantized weight, for both host and device. Users store these
// layouts, which docs/weights.md specifies.
#pragma once

#include "car/linear.h"
#include "format/element.h"

namespace car {

/// An int4 group has this many columns. An FP8 block has as many, and as many rows.
inline constexpr int64_t kWeightGroup = 128;

/// The columns of one row that share a scale.
struct WeightGroup {
  /// `column` counts from the start of the row. An int4 value is exact in float32.
  template <WeightFormat kFormat>
  CAR_INLINE float value(int64_t column) const {
    if constexpr (kFormat == WeightFormat::kFp8) {
      return fromFloat8(row[column]) * scale;
    } else {
      const int code = (row[column >> 1] >> (4 * (column & 1))) & 0xf;
      return (static_cast<float>(code) - zeroPoint) * scale;
    }
  }

  const uint8_t* row;
  float scale;
  float zeroPoint;
};

/// How many scales lie between those of neighbouring rows of scales, and of neighbouring groups.
struct ScaleGrid {
  /// A row of scales serves this many rows of the weight.
  int64_t rowsInScale;
  int64_t rowStride;
  int64_t groupStride;
};

/// `scales` is dense. It holds a float32 for each scale of FP8. For int4 it holds a scale and a
/// zero point of `scaleType`, which has 16 bits.
struct QuantizedWeight {
  template <WeightFormat kFormat>
  CAR_INLINE WeightGroup groupAt(int64_t row, int64_t column) const {
    const int64_t index =
        (row / grid.rowsInScale * grid.rowStride) + (column / kWeightGroup * grid.groupStride);
    const uint8_t* first = codes + (row * rowBytes);
    if constexpr (kFormat == WeightFormat::kFp8) {
      return {first, reinterpret_cast<const float*>(scales)[index], 0};
    } else {
      const auto number = [&](int part) {
        const uint16_t bits = reinterpret_cast<const uint16_t*>(scales)[(2 * index) + part];
        return scaleType == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
      };
      return {first, number(0), number(1)};
    }
  }

  WeightFormat format;
  const uint8_t* codes;
  int64_t rows;
  /// This counts values, and not bytes.
  int64_t columns;
  int64_t rowBytes;
  const std::byte* scales;
  DType scaleType;
  ScaleGrid grid;
};

/// Calls `visitor.template operator()<kFormat, T>()`, for a quantized format and a 16-bit dtype.
template <class Visitor>
void visitQuantized(WeightFormat format, DType dtype, const Visitor& visitor) {
  const auto inFormat = [&]<class T>(T /*type*/) {
    format == WeightFormat::kFp8 ? visitor.template operator()<WeightFormat::kFp8, T>()
                                 : visitor.template operator()<WeightFormat::kInt4, T>();
  };
  dtype == DType::kFloat16 ? inFormat(Float16{}) : inFormat(BFloat16{});
}

}  // namespace car
