// Whether a norm that can run inside the allreduce's kernel is faster there than as a second
// kernel.
#pragma once

#include "plan/kernels.h"

namespace car {

/// How the fused kernel's threads would cover a norm's rows.
enum class RowCover : uint8_t {
  /// Each row has a cluster of its own, in a kernel that pushes.
  kClusters,
  /// A row lies within one block, and no thread has a second row.
  kOnePass,
  kLong,
};

struct FusibleNorm {
  /// This is the method that the fused kernel would take.
  Method method;
  size_t bytes;
  RowCover cover;
  bool quantizes;
  /// Whether the second kernel would hold a row in its registers, and so read it only once.
  bool holdsRows;
};

bool fusingPays(const Topology& topology, const FusibleNorm& norm);

}  // namespace car
