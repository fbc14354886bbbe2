// One thread's view of a step: the part of the protocol that every kernel shares.
// docs/protocol.md gives the argument for its ordering.
#pragma once

#include "compute/launch.cuh"
#include "exchange/giving_up.cuh"

namespace car {

/// What a poll returns once it has all that it waits for.
inline constexpr int kNobody = -1;

enum class Barrier : uint8_t { kOpening, kClosing };

class Step {
 public:
  __device__ explicit Step(const Group& group)
      : group_(group),
        number_(loadRelaxed(&group.state->steps[blockIdx.x]) + 1),
        ok_(loadRelaxed(&group.state->failed) == 0) {}

  __device__ uint64_t number() const { return number_; }

  /// False once this thread knows of a failure. From then on it sends nothing and waits for nothing.
  __device__ bool ok() const { return ok_; }

  __device__ bool isPeer(int rank) const { return rank < group_.worldSize && rank != group_.rank; }

  /// Repeats `poll`, which returns a rank that it is waiting for, until it returns kNobody or the
  /// step fails. Every wait for a peer is this one.
  template <class Poll>
  __device__ __forceinline__ bool await(const Poll& poll) {
    Vigil vigil;
    for (uint32_t polls = 1; ok_; ++polls) {
      const int awaited = poll();
      if (awaited == kNobody) {
        return true;
      }
      if (polls % kPollsBetweenLooks == 0) {
        vigil = lookAround(group_, number_, awaited, vigil);
        ok_ = !vigil.over;
      }
    }
    return false;
  }

  /// `signature` as this rank's header has it.
  __device__ Signature signedWithRefusals(Signature signature) const {
    signature.refusals = loadRelaxed(&group_.state->refusals);
    return signature;
  }

  /// Releases all that this rank's earlier kernels did. `source` is an address of the peer's.
  __device__ void sendHeader(int peer, const Signature& ours, uintptr_t source = 0) const {
    if (ok_) {
      auto* header = headerAt(peer, group_.rank);
      if (!(group_.experiment & 1)) fenceAcquireRelease();
      storeRelaxed(header, {tagged(ours.options), tagged(ours.count)});
      storeRelaxed(header + 1, {tagged(ours.refusals), tagged(source / kVectorBytes)});
    }
  }

  /// Fails the step unless the peer is making the same call. Returns where its data is.
  __device__ const Vector* receiveHeader(int peer, const Signature& ours) {
    const Vector* header = headerAt(group_.rank, peer);
    Vector first{};
    Vector second{};
    const bool arrived = await([&] {
      first = loadRelaxed(header);
      second = loadAcquire(header + 1);
      return isCurrent(first) && isCurrent(second) ? kNobody : peer;
    });
    if (arrived) {
      expect(peer, ours, {first.low >> kTagBits, first.high >> kTagBits, second.low >> kTagBits});
    }
    return reinterpret_cast<const Vector*>((second.high >> kTagBits) * kVectorBytes);
  }

  __device__ void expect(int peer, const Signature& ours, const Signature& theirs) {
    if (ok_ && !(ours == theirs)) {
      blame(group_, number_, Cause::kMismatch, peer, ours, theirs);
      ok_ = false;
    }
  }

  /// One thread for each peer, after a __syncthreads: tells the peer's block of the same number
  /// that this one is here, and waits to hear the same. Orders all that both did before.
  __device__ void meet(int peer, Barrier barrier) {
    const auto flagsOf = [&](int rank) {
      return controlOf(group_, rank).flags[static_cast<int>(barrier)][blockIdx.x];
    };
    if (ok_) {
      if (group_.experiment & 8) storeRelaxed(flagsOf(peer) + group_.rank, number_); else
      storeRelease(flagsOf(peer) + group_.rank, number_);
    }
    const uint64_t* flag = flagsOf(group_.rank) + peer;
    await([&] { return loadAcquire(flag) == number_ ? kNobody : peer; });
  }

  /// A peer that has given up no longer guards its input, so what was read from it may be wrong.
  __device__ void failIfAborted(int peer) { ok_ = ok_ && !followAbort(group_, number_, peer); }

  /// A __syncthreads after which all threads of the block agree on `ok()`.
  __device__ bool syncBlock() {
    ok_ = __syncthreads_and(ok_ ? 1 : 0) != 0;
    return ok_;
  }

  /// Every thread of the grid ends with this. If any block has failed, the whole output is poisoned.
  __device__ void finish(const LocalSpan& output, DType dtype) {
    const bool ok = syncBlock();
    admitNextKernel();
    if (!ok) {
      poison(*group_.state, number_, output, poisonFor(dtype));
    }
    // Also for the blocks that this grid does not have.
    const uint32_t copy = blockIdx.x + (threadIdx.x * gridDim.x);
    if (copy < kMaxBlocks) {
      if (group_.experiment & 2) storeRelaxed(&group_.state->steps[copy], number_); else
      storeReleaseOnGpu(&group_.state->steps[copy], number_);
    }
  }

 private:
  static constexpr uint32_t kPollsBetweenLooks = 1024;
  static constexpr int kTagBits = 64 - kCountBits;

  __device__ Vector* headerAt(int receiver, int sender) const {
    return reinterpret_cast<Vector*>(&controlOf(group_, receiver).headers[number_ % 2][sender]);
  }

  __device__ uint64_t tagged(uint64_t payload) const {
    return payload << kTagBits | static_cast<uint16_t>(number_);
  }

  __device__ bool isCurrent(Vector words) const {
    return static_cast<uint16_t>((words.low ^ number_) | (words.high ^ number_)) == 0;
  }

  // The first block to get here waits until the others are done writing, which they soon are, since
  // they see the failure too.
  __device__ __noinline__ static void poison(State& state, uint64_t number, LocalSpan output,
                                             uint64_t bits) {
    auto* poisoned = reinterpret_cast<unsigned long long*>(&state.poisoned);
    if (__syncthreads_or(threadIdx.x == 0 && atomicExch(poisoned, number) != number) == 0) {
      return;
    }
    if (threadIdx.x < gridDim.x && threadIdx.x != blockIdx.x) {
      while (loadAcquire(&state.steps[threadIdx.x]) != number) {
      }
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < output.vectors(); i += blockDim.x) {
      output.store(i, {bits, bits});
    }
  }

  const Group& group_;
  uint64_t number_;
  bool ok_;
};

/// `finish` has a thread for each copy of the step.
inline constexpr int kMinThreads = kMaxBlocks;

}  // namespace car
