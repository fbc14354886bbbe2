// The roll call, by which a grid learns that its peers' grids are running before any has its input.
// The next kernel may then start, since it can no longer take room that a peer needs.
//
// Each block has an extra warp for it. That warp tells the peers' blocks of the same index that the
// block is there, and listens for the same. It is only a shortcut: if it hears nothing for a while
// it leaves, and the block admits the next kernel when it ends its step.
#pragma once

#include "device/step.cuh"

namespace car {

/// Returns the number of this grid among those that have called the roll. The step's number is not
/// known yet, since the kernel ahead may still be running. But all its blocks have been counted,
/// and each grid counts as kMaxBlocks blocks.
__device__ inline uint64_t countIntoRoll(State& state) {
  const uint32_t weight = blockIdx.x == 0 ? kMaxBlocks + 1 - gridDim.x : 1;
  return (atomicAdd(reinterpret_cast<unsigned long long*>(&state.rollCallBlocks), weight) /
          kMaxBlocks) +
         1;
}

/// The block's last warp calls this before `pdlWait`, and then exits. All ranks must launch the
/// same grid, and the block's other warps must leave admitting the next kernel to `Step::finish`.
__device__ inline void callRoll(const Group& group) {
  constexpr int kMostPolls = 64;
  const int peer = static_cast<int>(laneInWarp());
  // The heaps of a closed communicator may be gone.
  const bool hasFailed = loadRelaxed(&group.state->failed) != 0;
  const uint64_t grid = __shfl_sync(~0U, peer == 0 ? countIntoRoll(*group.state) : 0, 0);
  if (__any_sync(~0U, hasFailed ? 1 : 0) != 0) {
    return;
  }
  bool isPresent = peer >= group.worldSize || peer == group.rank;
  if (!isPresent) {
    storeRelaxed(&controlOf(group, peer).present[blockIdx.x][group.rank], grid);
    isPresent = kHasHooks && group.state->hooks.dropped == Guard::kRollCall;
  }
#pragma unroll 1
  for (int polls = 0; !isPresent && polls < kMostPolls; ++polls) {
    isPresent = loadRelaxed(&ownControl(group).present[blockIdx.x][peer]) >= grid;
  }
  if (__all_sync(~0U, isPresent ? 1 : 0) != 0) {
    pdlLaunchDependents();
  }
}

}  // namespace car
