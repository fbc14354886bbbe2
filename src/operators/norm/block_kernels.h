// The kernels that quantize a norm's result in scaled blocks.
#pragma once

#include "format/block_scaling.h"
#include "operators/norm/norm_kernels.h"

namespace car {

/// The outputs are aligned to a vector. `globalScale` is null unless the format has one.
struct FlatBlocks : ScaledBlocks {
  const float* globalScale;
};

/// This is the step of its own. `normed` is dense, and aligned to a vector.
void quantizeOnGpu(const std::byte* normed, DType dtype, const FlatBlocks& blocks, Stream stream);

/// Works as `normalizeOnGpu` does, for rows that a block can hold. The norm's `normed` may be null.
void normalizeToBlocks(const FlatNorm& norm, const FlatBlocks& blocks, Stream stream);

/// Works as `fusedNorm` does, for a plain norm that is one kernel. Its `normed` may be null.
void fusedQuantizedNorm(const FusedCall& sum, const FlatNorm& norm, const FlatBlocks& blocks);

}  // namespace car
