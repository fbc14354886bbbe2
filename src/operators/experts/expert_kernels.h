// The kernels that combine a rank's experts: a step of its own, and the Source of fused kernels.
#pragma once

#include "operators/experts/flat_experts.h"
#include "operators/norm/norm_kernels.h"

namespace car {

inline uint32_t vectorsInRow(const FlatExperts& experts) {
  return static_cast<uint32_t>(experts.width * elementBytes(experts.dtype) / kVectorBytes);
}

/// Whether the rows consist of aligned vectors, a warp's lanes can hold a token's choices, and a
/// grid can cover the result.
inline bool suitWarps(const FlatExperts& experts) {
  constexpr int64_t kWidest = 1 << 20;
  const size_t bytes = elementBytes(experts.dtype);
  const size_t edges = reinterpret_cast<uintptr_t>(experts.outputs) | (experts.rowStride * bytes) |
                       (experts.width * bytes);
  return edges % kVectorBytes == 0 && experts.rowStride >= 0 && experts.choices <= kWarp &&
         experts.tokens > 0 && experts.width > 0 && experts.width <= kWidest &&
         std::max(experts.tokens, experts.outputRows) <= INT32_MAX;
}

/// `output` is dense, and aligned to a vector.
void combineOnGpu(const Group& group, const FlatExperts& experts, std::byte* output, Stream stream);

/// These queue a push of 16-bit experts that suit warps. The norm is plain, and one kernel. They
/// return false, with nothing queued, unless the kernel has a thread for each vector. A longer
/// message is faster if the whole GPU combines it first.
[[nodiscard]] bool fusedExpertSum(const FusedCall& sum, const FlatExperts& experts);
[[nodiscard]] bool fusedExpertNorm(const FusedCall& sum, const FlatExperts& experts,
                                   const FlatNorm& norm);

}  // namespace car
