// The CPU's GEMM, which is torch's.
#pragma once

#include "arguments.h"
#include "car/linear.h"

namespace mylib {

/// The scales are those of a call whose input is FP8, and must outlive the result.
car::CpuGemm torchGemm(const std::optional<Tensor>& inputScale,
                       const std::optional<Tensor>& weightScale);

}  // namespace mylib
