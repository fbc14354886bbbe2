// A step for kernels with their own shape, such as a GEMM: any grid, in which only some warps of
// each block communicate. It can exchange headers and push data, but has no flag barriers. A block
// may start only after others have ended, so it must not wait for data from a peer's later block.
#pragma once

#include <concepts>

#include "device/step.cuh"

namespace car {

/// Whole warps of one block. A cooperative_groups::thread_block_tile of 32 or more threads fits.
template <class T>
concept CooperativeGroup = requires(const T& coop) {
  { coop.thread_rank() } -> std::integral;
  { coop.num_threads() } -> std::integral;
  coop.sync();
  { coop.all(1) } -> std::integral;
};

/// Consecutive warps of a one-dimensional block. They meet at a named barrier, from 1 to 15.
struct WarpSpan {
  __device__ uint32_t thread_rank() const { return threadIdx.x - (firstWarp * kWarp); }
  __device__ uint32_t num_threads() const { return warps * kWarp; }
  __device__ void sync() const { all(1); }

  __device__ bool all(int holds) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; barrier.red.and.pred p, %1, %2, p;"
        " selp.b32 %0, 1, 0, p; }"
        : "+r"(holds)
        : "r"(barrier), "r"(num_threads())
        : "memory");
    return holds != 0;
  }

  uint32_t firstWarp;
  uint32_t warps;
  uint32_t barrier;
};

/// One group of each block takes the step. Only its threads may write the kernel's output.
template <CooperativeGroup Coop>
class CoopStep : public ThreadStep {
 public:
  __device__ CoopStep(const Group& group, const Coop& coop)
      : ThreadStep(group, coop.thread_rank(),
                   blockIdx.x + (gridDim.x * (blockIdx.y + (gridDim.y * blockIdx.z))), 0),
        coop_(coop) {}

  /// Synchronizes the group, whose threads then agree on `ok()`.
  __device__ bool sync() {
    ok_ = all(ok_);
    return ok_;
  }

  /// All threads of the group end with this call, as in Step. The blocks count themselves, and the
  /// last one advances the step. If any block has failed, it first poisons the whole output.
  template <class Poison>
  __device__ void finish(const Poison& poison) {
    State& state = *group().state;
    const uint32_t last = (gridDim.x * gridDim.y * gridDim.z) - 1;
    stall(Point::kEnd);
    sync();
    pdlLaunchDependents();
    if (all(thread() != 0 || incrementAcquireRelease(&state.finishedBlocks, last) != last)) {
      return;
    }
    if (!all(loadRelaxed(&state.failed) == 0)) [[unlikely]] {
      poison(thread(), coop_.num_threads());
    }
    for (uint32_t copy = thread(); copy < kMaxBlocks; copy += coop_.num_threads()) {
      storeRelaxed(&state.steps[copy], number());
    }
  }

 private:
  // A tile's vote alone would not order memory.
  __device__ bool all(bool holds) const {
    coop_.sync();
    return coop_.all(holds ? 1 : 0) != 0;
  }

  Coop coop_;
};

}  // namespace car
