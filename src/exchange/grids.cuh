// The grids of kernels that take a step. Where blocks have flags, all ranks choose the same.
#pragma once

#include <algorithm>

#include "compute/launch.cuh"
#include "exchange/workspace.h"

namespace car {

inline constexpr int kMinThreads = 128;
inline constexpr uint32_t kMaxWarps = kMaxThreads / kWarp;

/// A step ends with a thread for each copy of its number, so `least` is kMaxBlocks or more.
struct BlockSizes {
  uint32_t least = kMinThreads;
  uint32_t most = kMaxThreads;
};

static_assert(kMinThreads >= kMaxBlocks);

/// Latency decides, so the threads are spread over many small blocks before any block grows. The
/// first `spared` blocks come on top.
inline Launch spreadLaunch(const Group& group, uint32_t wanted, Stream stream, uint32_t spared = 0,
                           BlockSizes sizes = {}) {
  const uint32_t workers = group.maxBlocks - spared;
  const uint32_t threads =
      std::clamp<uint32_t>(roundUp(divideUp(wanted, workers), 32U), sizes.least, sizes.most);
  return {std::max(spared + std::min(workers, divideUp(wanted, threads)), 1U), threads, stream,
          group.dependentLaunch};
}

/// For kernels whose blocks each release flags, which slows the others' too: beyond a few blocks,
/// those grow first.
inline Launch packedLaunch(Group group, uint32_t wanted, Stream stream) {
  constexpr uint32_t kFew = 16;
  group.maxBlocks =
      std::min(group.maxBlocks, std::max(kFew, divideUp<uint32_t>(wanted, kMaxThreads)));
  return spreadLaunch(group, wanted, stream);
}

}  // namespace car
