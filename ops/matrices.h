// Tensors as the operands of a GEMM.
#pragma once

#include "arguments.h"
#include "car/linear.h"

namespace mylib {

/// A tensor of one dimension or more, with all but the last as its rows.
struct Operand {
  /// Copies the tensor if a GEMM cannot read it where it is. Throws as `Tensor::view` does.
  Operand(Tensor given, const char* argument, car::Device device);

  Tensor tensor;
  car::Matrix matrix;
};

/// Fills `output`, which is dense, with `input` times the transposed `weight`. The caller has
/// checked the arguments.
void multiplyInTorch(const Operand& input, const Operand& weight,
                     const std::optional<Tensor>& inputScale,
                     const std::optional<Tensor>& weightScale, const Tensor& output);

}  // namespace mylib
