// Where a thread is in a one-dimensional grid, and which vectors of a message it takes.
#pragma once

#include "device/limits.h"

namespace car {

__device__ inline uint32_t laneInWarp() {
  return threadIdx.x % kWarp;
}

__device__ inline uint32_t threadInGrid() {
  return (blockIdx.x * blockDim.x) + threadIdx.x;
}

__device__ inline uint32_t threadsInGrid() {
  return gridDim.x * blockDim.x;
}

/// This index lies beyond any message, even when a message's size is added to it a few times.
inline constexpr uint32_t kNowhere = 1U << 30;

/// A thread takes the vector at `lead + offset`, and every `stride`-th after it. Threads that must
/// synchronize on the way have the same `lead`, and loop while that is within the message.
struct ThreadRange {
  /// Gives the first `threads` of each block vectors of their own, except in the `headerBlocks`.
  __device__ static ThreadRange flat(uint32_t headerBlocks = 0, uint32_t threads = blockDim.x) {
    const uint32_t first = ((blockIdx.x - headerBlocks) * threads) + threadIdx.x;
    return {blockIdx.x < headerBlocks ? kNowhere : first, 0, (gridDim.x - headerBlocks) * threads};
  }

  __device__ uint32_t at(int iteration) const { return lead + offset + (iteration * stride); }

  __device__ ThreadRange after(int iterations) const {
    return {lead + (iterations * stride), offset, stride};
  }

  uint32_t lead;
  uint32_t offset;
  uint32_t stride;
};

}  // namespace car
