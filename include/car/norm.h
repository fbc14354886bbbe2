// The arguments of an allreduce that goes on to a residual and an RMSNorm. docs/fusions.md has the
// arithmetic.
#pragma once

#include "car/types.h"

namespace car {

/// All options must be the same on every rank.
struct NormOptions {
  /// The residual has the input's dtype and shape.
  std::optional<TensorView> residual{};
  /// The bias is added once, as `AllreduceOptions::bias` is.
  std::optional<TensorView> bias{};
  double eps = 1e-6;
  /// This is added to each element of the weight.
  double weightOffset = 0;
  Codec codec = Codec::kNone;
};

/// Room for a result in saturating e4m3fn. A value is its code times its scale.
struct Fp8Output {
  /// The codes are dense, with one for each element.
  uint8_t* codes = nullptr;
  /// This float32 tensor gets a scale for each block of each row, or a copy of the static scale. On
  /// the CPU it may have any strides, and on a GPU it is dense, by row or by column.
  TensorView scales{};
  /// This many elements share a scale. 0 stands for the whole row.
  int64_t blockSize = 0;
  /// A static scale is one float32 for the whole tensor. Without it, each block gets its own scale.
  std::optional<TensorView> staticScale{};
};

/// These formats have a scale of one byte for each block. docs/quantized-norms.md describes them.
enum class BlockFormat : uint8_t { kNvFp4, kMxFp4, kMxFp8, kFp8Ue8m0 };
enum class ScaleLayout : uint8_t { kLinear, kSwizzled, kPacked };

std::string_view name(BlockFormat format);
std::string_view name(ScaleLayout layout);

/// The sizes, in bytes, of a row's codes and of the matrix of all scales.
struct BlockShapes {
  int64_t codeColumns;
  int64_t scaleRows;
  int64_t scaleColumns;
};

BlockShapes blockShapesOf(BlockFormat format, ScaleLayout layout, int64_t rows, int64_t width);

/// Room for a result in such a format, with exactly the sizes that `blockShapesOf` gives.
struct BlockOutput {
  BlockFormat format = BlockFormat::kMxFp8;
  ScaleLayout scaleLayout = ScaleLayout::kLinear;
  std::span<uint8_t> codes{};
  std::span<uint8_t> scales{};
  /// NVFP4 needs this one float32, and the other formats take none.
  std::optional<TensorView> globalScale{};
  /// If this is given, it gets the result before the quantization. Ranks may differ in that.
  std::optional<TensorView> normed{};
};

}  // namespace car
