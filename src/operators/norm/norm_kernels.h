// The norm's kernels on a GPU: a step of its own, and the fused form, which has the same bits.
#pragma once

#include "algorithms/fused_call.h"
#include "format/norm.h"
#include "plan/fusion.h"

namespace car {

/// All that a kernel needs of a plain norm.
struct NormRows {
  const std::byte* residual;
  const std::byte* weight;
  std::byte* sums;
  std::byte* normed;
  NormConstants<float> inFloat32;
};

/// A NormTask whose tensors are all dense, and aligned to a vector. Those that it lacks are null.
struct FlatNorm : NormRows {
  static constexpr int64_t kWidestHeldRow = 8192;

  /// Returns the norm of the `count` rows from `first` on.
  FlatNorm part(int64_t first, int64_t count) const;

  /// Whether one scale serves a whole row, and has to be found.
  CAR_INLINE bool scalesRows() const { return staticScale == nullptr && blockSize == width; }

  /// Whether the threads with a vector each of one FP8 block, if any, need no other warp.
  bool hasBlocksWithinWarps() const;

  template <class A>
  CAR_INLINE const NormConstants<A>& constants() const {
    if constexpr (std::is_same_v<A, float>) {
      return inFloat32;
    } else {
      return inFloat64;
    }
  }

  DType dtype;
  /// Whether the weight is float32, and `dtype` is not.
  bool otherWeight;
  /// Whether a step of its own may start, and wait, while the allreduce still runs.
  bool startsEarly;
  int64_t rows;
  int64_t width;
  NormConstants<double> inFloat64;

  uint8_t* codes;
  int64_t blockSize;
  const float* staticScale;
  float* scales;
  int64_t scaleRowStride;
  int64_t scaleBlockStride;
};

/// A NaN in the sums reaches all outputs but a static scale's copy, which is NaN after a failure.
void normalizeOnGpu(const Group& group, const FlatNorm& norm, Stream stream);

/// Whether that step has its fast kernels, in which a block holds a row in its registers.
bool canHoldRows(const FlatNorm& norm);

/// The outputs of a norm, which a failure poisons. Each is a whole number of 32-bit words.
struct NormOutputs {
  struct Range {
    void* data;
    size_t bytes;
  };

  static NormOutputs of(const FlatNorm& norm);

  Range ranges[3];
};

/// The answer depends only on what all ranks share.
bool canFuse(const Group& group, const FlatNorm& norm);

/// Returns how the fused kernel of that `method` would cover a norm that can be fused.
RowCover coverOf(const Group& group, const FlatNorm& norm, Method method);

/// Whether a norm that can be fused calls the roll, if it is pushed in one shot.
bool callsRoll(const Group& group, const FlatNorm& norm);

/// Queues `sum`, the allreduce of the rows of `norm`, in one kernel with their norm. Its method is
/// a push, or the pulled two-shot. A failure fills `poisoned`.
void fusedNorm(const FusedCall& sum, const FlatNorm& norm, const NormOutputs& poisoned);

}  // namespace car
