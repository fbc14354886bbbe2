// The sizes that the protocol's memory is laid out for.
#pragma once

#include "format/numeric.h"

namespace car {

inline constexpr int kWarp = 32;

/// The kernels over peer memory serve up to this many ranks.
inline constexpr int kMaxPeers = 8;

/// The workspace has flags, and a copy of the step's number, for this many blocks.
inline constexpr int kMaxBlocks = 64;
inline constexpr int kMinThreads = 128;
inline constexpr int kMaxThreads = 512;
inline constexpr uint32_t kMaxWarps = kMaxThreads / kWarp;

static_assert(kMinThreads >= kMaxBlocks, "one block must have a thread for each copy of the step");
static_assert(kMinThreads >= 2 * kWarp, "one warp exchanges headers while another exchanges flags");
static_assert(kMaxPeers <= kWarp, "the first warp has a thread for each peer");

/// One fused kernel handles at most this many bytes. Larger messages are cut into chunks.
inline constexpr size_t kChunkBytes = 16 * kMiB;

/// The largest message that can be pushed in one shot, and so the size of a push slot. These are
/// SGLang's crossovers on Hopper, except that it pushes up to 16 MB between two ranks.
constexpr size_t pushLimit(int worldSize) {
  if (worldSize <= 2) {
    return 8 * kMiB;
  }
  return worldSize <= 4 ? 384 * kKiB : 128 * kKiB;
}

/// The largest message that can be pushed in two shots.
constexpr size_t twoShotPushLimit(int worldSize) {
  if (worldSize <= 2) {
    return 0;
  }
  return worldSize <= 4 ? kMiB : 512 * kKiB;
}

/// The size of one set of slots. A lookup may fill a whole set, since each row has one sender.
constexpr size_t slotSetBytes(int worldSize) {
  return worldSize <= 2 ? pushLimit(worldSize) : 4 * kMiB;
}

}  // namespace car
