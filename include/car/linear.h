// The arguments of a GEMM that goes on to an allreduce. docs/fusions.md has the arithmetic.
#pragma once

#include <functional>

#include "car/types.h"

namespace car {

/// Strides are in elements. On a GPU the elements of a row, or of a column, are neighbours.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  /// If this is set, the elements are e4m3fn, whatever `dtype` says.
  bool isFp8 = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t rowStride = 0;
  int64_t columnStride = 1;
};

struct LinearOptions {
  /// The bias is added once, as `AllreduceOptions::bias` is.
  std::optional<TensorView> bias{};
  /// FP8 needs both scales. Each is one float32 for the whole matrix, or one for each row.
  std::optional<TensorView> inputScale{};
  std::optional<TensorView> weightScale{};
  Codec codec = Codec::kNone;
  /// The CPU engine has no GEMM. It calls this once, to fill the output with this rank's product.
  std::function<void()> multiplyOnCpu{};
};

}  // namespace car
