// Tensors as the operands of a GEMM.
#pragma once

#include "arguments.h"
#include "car/linear.h"

namespace mylib {

/// A tensor of one dimension or more, with all but the last as its rows.
struct Operand {
  /// Copies the tensor if the library cannot read it where it is. Throws as `Tensor::view` does.
  Operand(Tensor given, const char* argument, car::Device device, bool isQuantized = false);

  Tensor tensor;
  car::Matrix matrix;
};

}  // namespace mylib
