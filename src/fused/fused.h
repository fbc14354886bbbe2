// Allreduces of one chunk in one kernel, over peer memory. They give the staged form's bits.
#pragma once

#include "compute/compute.h"
#include "exchange/workspace.h"

namespace car {

/// The vectors of a message that one rank owns in two-shot. It may have none.
struct Slice {
  uint32_t begin;
  uint32_t count;
};

struct FusedTask {
  Signature signature;
  /// Aligned to a vector. They may be the same.
  const std::byte* input;
  std::byte* output;
  uint32_t bytes;
  Reduction reduction;
  /// What a failure fills. The last kernel of a call fails if any has, so it can do that for all.
  std::byte* poisoned;
  uint32_t poisonedBytes;

  // The functions here set the rest.

  /// 1 if block 0 has only the headers of a push.
  uint32_t spared = 0;
  /// The most vectors that a slice has.
  uint32_t longest = 0;
  Slice own{};
  /// By turn.
  Slice foreign[kMaxPeers - 1]{};
};

/// For floating types, up to `pushLimit` and `twoShotPushLimit`.
void pushOneShot(const Group& group, FusedTask task, Stream stream);
void pushTwoShot(const Group& group, FusedTask task, Stream stream);

/// Unless it is staged, the input has room for whole vectors, and in one-shot is not the output.
void pullOneShot(const Group& group, const FusedTask& task, const Offer& offer, Stream stream);
void pullTwoShot(const Group& group, FusedTask task, const Offer& offer, Stream stream);

/// With a codec, not for float64, whose sums would not fit in the registers.
void streamedTwoShot(const Group& group, const FusedTask& task, Codec codec, Stream stream);

void loadStreamedTwoShot();
void loadPushes(int worldSize);
void loadPullOneShot(int worldSize);
void loadPullTwoShot(int worldSize);

}  // namespace car
