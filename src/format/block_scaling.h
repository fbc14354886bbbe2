// The formats in which a norm's result has a scale of one byte for each block, for both host and
// device. docs/quantized-norms.md has the arithmetic and the layouts.
#pragma once

#include <cmath>

#include "car/norm.h"
#include "format/element.h"

namespace car {

inline constexpr float kLargestFloat4 = 6;

/// Rounds to the nearest e2m1, with ties to even, and saturates. It has no NaN, which gives 0.
CAR_INLINE uint8_t toFloat4(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude =
      std::min(bits & 0x7fffffffU, std::bit_cast<uint32_t>(float{kLargestFloat4}));
  // Floats from 2^22 on are a half apart, as e2m1's subnormals are.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p22F) -
                             std::bit_cast<uint32_t>(0x1p22F);
  const uint32_t normal = roundOff<22>(magnitude - (126U << 23));
  const uint32_t code =
      ((bits >> 28) & 8U) | (magnitude < std::bit_cast<uint32_t>(1.0F) ? subnormal : normal);
  return std::isnan(value) ? 0 : static_cast<uint8_t>(code);
}

/// A block's scale as it is stored, and the factor that turns its values into codes.
struct BlockScale {
  uint8_t code;
  float factor;
};

struct BlockScaling {
  /// All ones is a NaN in both e4m3fn and e8m0.
  static constexpr uint8_t kNan = 0xff;

  CAR_INLINE bool hasFp4Codes() const {
    return format == BlockFormat::kNvFp4 || format == BlockFormat::kMxFp4;
  }

  /// A block has two to this power elements.
  CAR_INLINE int blockShift() const {
    if (format == BlockFormat::kNvFp4) {
      return 4;
    }
    return format == BlockFormat::kFp8Ue8m0 ? 7 : 5;
  }

  /// `largest` is the block's largest magnitude. Only NVFP4 uses the `global` scale.
  CAR_INLINE BlockScale scaleFor(float largest, float global) const {
    if (!std::isfinite(largest) || std::isnan(global)) {
      return {kNan, std::bit_cast<float>(0x7fffffffU)};
    }
    if (format == BlockFormat::kNvFp4) {
      const uint8_t code = largest == 0 ? 0 : toFloat8(global * (largest * (1 / kLargestFloat4)));
      const float scale = fromFloat8(code) * (1 / global);
      return {code, scale == 0 ? 0 : 1 / scale};
    }
    const float least = largest / (hasFp4Codes() ? float{kLargestFloat4} : float{kLargestFloat8});
    // Any digit after the first carries into the exponent. The smallest scale is subnormal.
    const uint32_t exponent =
        least <= 0x1p-127F ? 0 : (std::bit_cast<uint32_t>(least) + 0x7fffffU) >> 23;
    return {static_cast<uint8_t>(exponent), std::bit_cast<float>((254 - exponent) << 23)};
  }

  BlockFormat format;
};

/// Where the scales of some rows lie. Swizzled ones come in tiles of 128 rows by 4 blocks.
/// Packed ones come in words of 4 blocks, and the same word of all rows lies side by side.
struct ScaleMap {
  static constexpr int kTileRows = 128;
  static constexpr int kTileBlocks = 4;
  /// A tensor copy needs each column of packed words to start at a multiple of 16 bytes.
  static constexpr int kPackedRows = 4;
  /// Rows that are this far apart are neighbours in a tile.
  static constexpr int kRowsInQuarter = kTileRows / 4;

  CAR_INLINE int64_t storedRows() const {
    if (layout == ScaleLayout::kPacked) {
      return roundUp<int64_t>(rows, kPackedRows);
    }
    return layout == ScaleLayout::kSwizzled ? roundUp<int64_t>(rows, kTileRows) : rows;
  }

  CAR_INLINE int64_t storedBlocks() const {
    return layout == ScaleLayout::kLinear ? blocks : roundUp<int64_t>(blocks, kTileBlocks);
  }

  CAR_INLINE int64_t bytes() const { return storedRows() * storedBlocks(); }

  CAR_INLINE uint64_t offsetOf(uint64_t row, uint64_t block) const {
    if (layout == ScaleLayout::kLinear) {
      return (row * blocks) + block;
    }
    if (layout == ScaleLayout::kPacked) {
      return (((block / kTileBlocks * storedRows()) + row) * kTileBlocks) + (block % kTileBlocks);
    }
    const uint64_t inTile = (row % kRowsInQuarter * 4) + (row % kTileRows / kRowsInQuarter);
    return (((row / kTileRows * storedBlocks()) + (block / kTileBlocks * kTileBlocks)) *
            kTileRows) +
           (inTile * kTileBlocks) + (block % kTileBlocks);
  }

  int64_t rows;
  int64_t blocks;
  ScaleLayout layout;
};

/// The outputs of a quantization. The codes are dense, and the first of two FP4 codes is the lower.
struct ScaledBlocks {
  CAR_INLINE int64_t width() const { return map.blocks << scaling.blockShift(); }
  CAR_INLINE int64_t codeBytes() const {
    return map.rows * width() / (scaling.hasFp4Codes() ? 2 : 1);
  }

  BlockScaling scaling;
  ScaleMap map;
  uint8_t* codes;
  uint8_t* scales;
};

}  // namespace car
