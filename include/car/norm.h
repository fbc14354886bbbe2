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

}  // namespace car
