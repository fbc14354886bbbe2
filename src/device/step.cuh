// A step is a kernel's part in the protocol (docs/protocol.md): its number, its waits and its end.
#pragma once

#include "device/pdl.cuh"
#include "device/thread_range.cuh"
#include "device/wait.cuh"
#include "format/dtype.h"

namespace car {

/// A `Poison` for `finish`, which fills a dense output with NaN, or with zeros for integers.
struct FillOutput {
  __device__ FillOutput(const LocalSpan& span, DType dtype)
      : output(span), bits(poisonFor(dtype)) {}

  __device__ void operator()(uint32_t thread, uint32_t threads) const {
    for (uint32_t i = thread; i < output.vectors(); i += threads) {
      output.store(i, {bits, bits});
    }
  }

  LocalSpan output;
  uint64_t bits;
};

/// What one thread knows of a step. Kernels make a Step or a CoopStep, after `pdlWait`.
class ThreadStep {
 public:
  __device__ const Group& group() const { return group_; }
  __device__ uint64_t number() const { return number_; }

  /// These return the thread's index among its block's threads in the step, and the block's index.
  __device__ int thread() const { return static_cast<int>(thread_); }
  __device__ uint32_t block() const { return block_; }

  /// Returns false once this thread knows of a failure. It then sends nothing and never waits.
  __device__ bool ok() const { return ok_; }

  /// A negative rank wraps, so that one comparison tests both ends of the range.
  __device__ bool isPeer(uint32_t rank) const {
    // NOLINTBEGIN(modernize-use-integer-sign-comparison): std::cmp_less would test the signs too.
    return rank < static_cast<uint32_t>(group_.worldSize) &&
           rank != static_cast<uint32_t>(group_.rank);
    // NOLINTEND(modernize-use-integer-sign-comparison)
  }

  /// These two apply the race tests' hooks. Only the second block stalls, so that it falls behind
  /// the other blocks as well as behind the peers.
  __device__ void stall([[maybe_unused]] Point point) const {
    if constexpr (kHasHooks) {
      const Hooks& asked = group_.state->hooks;
      if (asked.stallAt == point && (block_ == min(gridDim.x - 1, 1U) || point == Point::kHeader)) {
        asm volatile("// A stall for tests.");
        pause(asked.stallMs);
      }
    }
  }

  __device__ bool keeps(Guard guard) const {
    return !kHasHooks || group_.state->hooks.dropped != guard;
  }

  /// Repeats `poll` until it returns true, or the step fails. `awaited` names a rank that the last
  /// poll missed, or kSomePeer. Every wait for a peer goes through here, and so has a deadline.
  template <class Poll, class Awaited>
  __device__ __forceinline__ bool await(const Poll& poll, const Awaited& awaited) {
    PackedWait wait = 0;
    for (uint32_t polls = 1; ok_; ++polls) {
      if (poll()) {
        return true;
      }
      if (polls % kPollsBetweenChecks == 0) [[unlikely]] {
        wait = checkDeadline(group_, number_, awaited(), wait);
        ok_ = wait != kWaitIsOver;
      }
    }
    return false;
  }

  /// Adds this rank's count of refused calls, which lives on the GPU so that replays see it.
  __device__ Signature withRefusals(Signature signature) const {
    signature.refusals = refusals_;
    return signature;
  }

  __device__ void expect(int peer, const Signature& ours, const Signature& theirs) {
    if (ok_ && !(ours == theirs)) [[unlikely]] {
      blame(group_, number_, Cause::kMismatch, peer, ours, theirs);
      ok_ = false;
    }
  }

  __device__ void fail(Cause cause, int peer) {
    if (ok_) {
      blame(group_, number_, cause, peer);
      ok_ = false;
    }
  }

  /// Fails the step if `peer` has given up on it, or on an earlier one.
  __device__ void failWith(int peer) { ok_ = ok_ && !followAbort(group_, number_, peer); }

 protected:
  // All that a header needs is loaded at once, because a second load would delay every small call.
  __device__ ThreadStep(const Group& group, uint32_t thread, uint32_t block, uint32_t copy)
      : group_(group), thread_(thread), block_(block) {
    const Vector failedAndRefusals = loadRelaxed(reinterpret_cast<Vector*>(&group.state->failed));
    number_ = group.state->steps[copy] + 1;
    refusals_ = failedAndRefusals.high;
    ok_ = failedAndRefusals.low == 0;
  }

  // This loops because __nanosleep may return at once.
  __device__ static void pause(uint64_t milliseconds) {
    for (const uint64_t end = nanoseconds() + (milliseconds * 1'000'000); nanoseconds() < end;) {
      __nanosleep(10'000);
    }
  }

  bool ok_;

 private:
  static constexpr uint32_t kPollsBetweenChecks = 1024;

  const Group& group_;
  uint32_t thread_;
  uint32_t block_;
  uint64_t number_;
  uint64_t refusals_;
};

/// A step that all threads of a one-dimensional grid take, with at most `Group::maxBlocks` blocks.
/// Each block has its own copy of the step's number, so that no block waits for another at the end.
class Step : public ThreadStep {
 public:
  __device__ explicit Step(const Group& group)
      : ThreadStep(group, threadIdx.x, blockIdx.x, blockIdx.x) {}

  /// This is a __syncthreads after which all threads of the block agree on `ok()`.
  __device__ bool sync() {
    ok_ = __syncthreads_and(ok_ ? 1 : 0) != 0;
    return ok_;
  }

  /// Every thread of the grid ends with this call. If any block has failed, all threads of one
  /// block call `poison(thread, threads)`, which fills the whole output.
  template <class Poison>
  __device__ void finish(const Poison& poison) {
    stall(Point::kEnd);
    // This barrier also waits for a roll call, so the next grid finds this one counted whole.
    const bool ok = sync();
    pdlLaunchDependents();
    if (!ok) [[unlikely]] {
      poisonOnce(*group().state, number(), poison);
    }
    // The copies of the blocks that this grid lacks must advance too.
    if (const uint32_t copy = blockIdx.x + (threadIdx.x * gridDim.x); copy < kMaxBlocks) {
      storeRelaxed(&group().state->steps[copy], number());
    }
  }

  /// Ends a step whose kernel has no output to poison.
  __device__ void finish() { finish(FillOutput({nullptr, 0}, DType::kFloat32)); }

 private:
  // The first block to get here waits until the others are done writing, which is soon, since they
  // see the failure too. Their last stores are not releases, which would cost every successful call
  // 0.4 us. So this block then pauses, for about a thousand times as long as a store is under way.
  template <class Poison>
  __device__ __noinline__ static void poisonOnce(State& state, uint64_t number, Poison poison) {
    auto* poisoned = reinterpret_cast<unsigned long long*>(&state.poisoned);
    const bool first = threadIdx.x == 0 && atomicExch(poisoned, number) != number;
    if (__syncthreads_or(first ? 1 : 0) == 0) {
      return;
    }
    // Only replays that the caller has left unordered can use up this time.
    const uint64_t end = nanoseconds() + 5'000'000'000;
    for (uint32_t block = threadIdx.x; block < gridDim.x; block += kWarp) {
      while (block != blockIdx.x && loadAcquire(&state.steps[block]) < number &&
             nanoseconds() < end) {
      }
    }
    // A warp that has called the roll is no longer there.
    const int threads = __syncthreads_count(1);
    pause(2);
    poison(threadIdx.x, threads);
  }
};

}  // namespace car
