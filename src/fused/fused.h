// Allreduces of one chunk in one kernel, over peer memory. They give the staged form's bits.
#pragma once

#include "compute/compute.h"
#include "exchange/workspace.h"

namespace car {

struct FusedTask {
  Signature signature;
  /// Aligned to a vector. They may be the same.
  const std::byte* input;
  std::byte* output;
  uint32_t bytes;
  Reduction reduction;
};

/// For floating types, up to `pushLimit`.
void pushOneShot(const Group& group, const FusedTask& task, Stream stream);

/// Unless it is staged, the input is whole vectors, and for one-shot it is not the output.
void pullOneShot(const Group& group, const FusedTask& task, const Offer& offer, Stream stream);
void pullTwoShot(const Group& group, const FusedTask& task, const Offer& offer, Stream stream);

/// With a codec, not for float64, whose sums would not fit in the registers.
void streamedTwoShot(const Group& group, const FusedTask& task, Codec codec, Stream stream);

void loadStreamedTwoShot();
void loadPushOneShot(int worldSize);
void loadPullOneShot(int worldSize);
void loadPullTwoShot(int worldSize);

}  // namespace car
