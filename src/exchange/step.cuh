// One thread's view of a step: the part of the protocol that every kernel shares.
// docs/protocol.md gives the argument for its ordering.
#pragma once

#include "exchange/giving_up.cuh"
#include "exchange/grids.cuh"

namespace car {

enum class Barrier : uint8_t { kOpening, kClosing };

class Step {
 public:
  __device__ explicit Step(const Group& group)
      : Step(group, loadRelaxed(reinterpret_cast<const Vector*>(&group.state->failed))) {}

  __device__ uint64_t number() const { return number_; }

  /// False once this thread knows of a failure. From then on it sends nothing and waits for
  /// nothing.
  __device__ bool ok() const { return ok_; }

  /// A negative rank wraps, so that one comparison tests both ends of the range.
  __device__ bool isPeer(uint32_t rank) const {
    // NOLINTBEGIN(modernize-use-integer-sign-comparison): std::cmp_less would test the signs too.
    return rank < static_cast<uint32_t>(group_.worldSize) &&
           rank != static_cast<uint32_t>(group_.rank);
    // NOLINTEND(modernize-use-integer-sign-comparison)
  }

  /// The hooks of link/hooks.h. Only the second block stalls, so that it falls behind the others
  /// too.
  __device__ void stall([[maybe_unused]] Point point) const {
    if constexpr (kHasHooks) {
      const Hooks& asked = group_.state->hooks;
      if (asked.stallAt == point &&
          (blockIdx.x == min(gridDim.x - 1, 1U) || point == Point::kHeader)) {
        asm volatile("// A stall for tests.");
        pause(asked.stallMs);
      }
    }
  }

  __device__ bool keeps(Guard guard) const {
    return !kHasHooks || group_.state->hooks.dropped != guard;
  }

  /// Which of the two sets of slots this step uses.
  __device__ uint32_t slotSet() const { return keeps(Guard::kSecondSlots) ? number_ % 2 : 0; }

  /// Repeats `poll` until it returns true, or the step fails. `awaited` names a rank that the last
  /// poll missed, or kSomePeer. Every wait for a peer is this one.
  template <class Poll, class Awaited>
  __device__ __forceinline__ bool await(const Poll& poll, const Awaited& awaited) {
    Vigil vigil;
    for (uint32_t polls = 1; ok_; ++polls) {
      if (poll()) {
        return true;
      }
      if (polls % kPollsBetweenLooks == 0) [[unlikely]] {
        vigil = lookAround(group_, number_, awaited(), vigil);
        ok_ = !vigil.over;
      }
    }
    return false;
  }

  /// `signature` as this rank's header has it.
  __device__ Signature signedWithRefusals(Signature signature) const {
    signature.refusals = refusals_;
    return signature;
  }

  /// It vouches only for earlier kernels. Their accesses to this GPU's memory are complete, so only
  /// a heap on the host needs a release. `source` is an address of the peer's.
  __device__ void sendHeader(int peer, const Signature& ours, uintptr_t source = 0) const {
    stall(Point::kHeader);
    if (ok_) {
      if (group_.heapsOnHost) [[unlikely]] {
        fenceAcquireRelease();
      }
      auto* header = headerIn(controlOf(group_, peer), group_.rank);
      storeRelaxed(header, {tagged(ours.options), tagged(ours.count)});
      storeRelaxed(header + 1, {tagged(ours.refusals), tagged(source / kVectorBytes)});
    }
  }

  /// Fails the step unless the peer is making the same call. Returns where its data is.
  /// Reads of one line of host memory queue up, so there only block 0 reads it, and tells the
  /// others. They learn no ordering from that, and need none: all that they read there has a flag.
  __device__ const Vector* receiveHeader(int peer, const Signature& ours) {
    auto* relay = reinterpret_cast<Vector*>(&group_.state->relayed[peer]);
    const Vector* header =
        group_.heapsOnHost && blockIdx.x > 0 ? relay : headerIn(ownControl(group_), peer);
    Vector first{};
    Vector second{};
    const bool arrived = await(
        [&] {
          first = loadRelaxed(header);
          second = loadAcquire(header + 1);
          return isCurrent(first) && isCurrent(second);
        },
        [&] { return peer; });
    if (arrived) {
      storeRelaxedIf(group_.heapsOnHost && blockIdx.x == 0, relay, first);
      storeRelaxedIf(group_.heapsOnHost && blockIdx.x == 0, relay + 1, second);
      expect(peer, ours, {first.low >> kTagBits, first.high >> kTagBits, second.low >> kTagBits});
    }
    return reinterpret_cast<const Vector*>((second.high >> kTagBits) * kVectorBytes);
  }

  /// Block 0 sends this rank's header, and the first threads of every block each receive a peer's.
  __device__ void compareHeaders(const Signature& signature) {
    if (const int peer = static_cast<int>(threadIdx.x); isPeer(peer)) {
      const Signature ours = signedWithRefusals(signature);
      if (blockIdx.x == 0) {
        sendHeader(peer, ours);
      }
      if (keeps(Guard::kHeaderWait)) {
        receiveHeader(peer, ours);
      }
    }
  }

  __device__ void expect(int peer, const Signature& ours, const Signature& theirs) {
    if (ok_ && !(ours == theirs)) [[unlikely]] {
      blame(group_, number_, Cause::kMismatch, peer, 0, ours, theirs);
      ok_ = false;
    }
  }

  __device__ void fail(Cause cause, int peer) {
    if (ok_) {
      blame(group_, number_, cause, peer);
      ok_ = false;
    }
  }

  /// After a __syncthreads: tells the peer's block of the same number that this one is here, and
  /// releases all that this one has done.
  __device__ void arrive(int peer, Barrier barrier) const {
    stall(Point::kFlag);
    if (ok_) {
      storeRelease(flagIn(controlOf(group_, peer), group_.rank, barrier), number_);
    }
  }

  /// `arrive`, for a block that has nothing to release but loads whose values it has used. It saves
  /// the fence.
  __device__ void arriveWithoutWrites(int peer, Barrier barrier) const {
    stall(Point::kFlag);
    if (ok_) {
      storeRelaxed(flagIn(controlOf(group_, peer), group_.rank, barrier), number_);
    }
  }

  __device__ void awaitArrival(int peer, Barrier barrier) {
    const uint64_t* flag = flagIn(ownControl(group_), peer, barrier);
    if (keeps(barrier == Barrier::kOpening ? Guard::kOpeningFlag : Guard::kClosingFlag)) {
      await([&] { return loadAcquire(flag) == number_; }, [&] { return peer; });
    }
  }

  /// As `arrive`, for a step with many rounds. The count only rises, so a peer may miss some.
  __device__ void announceRounds(int peer, uint32_t done) const {
    stall(Point::kFlag);
    if (ok_) {
      storeRelease(roundsAt(peer, group_.rank), number_ << kRoundBits | done);
    }
  }

  __device__ void awaitRounds(int peer, uint32_t done) {
    const uint64_t* rounds = roundsAt(group_.rank, peer);
    const uint64_t wanted = number_ << kRoundBits | done;
    if (keeps(Guard::kRoundFlag)) {
      await([&] { return static_cast<int64_t>(loadAcquire(rounds) - wanted) >= 0; },
            [&] { return peer; });
    }
  }

  /// A peer that has given up no longer guards its input, so what was read from it may be wrong.
  /// Heaps on the host hold only copies, which a failed rank never writes again.
  /// This starts the look for that, and `failIfAborted` takes what it returns.
  __device__ uint64_t lookForAbort(int peer) const {
    const bool looks = isPeer(peer) && !group_.heapsOnHost && keeps(Guard::kAbortCheck);
    return looks ? loadRelaxed(&ownControl(group_).aborts[peer].step) : 0;
  }

  __device__ void failIfAborted(int peer, uint64_t seen) {
    if (seen != 0) [[unlikely]] {
      ok_ = ok_ && !followAbort(group_, number_, peer);
    }
  }

  /// A __syncthreads after which all threads of the block agree on `ok()`.
  __device__ bool syncBlock() {
    ok_ = __syncthreads_and(ok_ ? 1 : 0) != 0;
    return ok_;
  }

  __device__ void finish(const LocalSpan& output, DType dtype) {
    finish(Fill{output, poisonFor(dtype)});
  }

  /// Every thread of the grid ends with this. If any block has failed, all threads of one call
  /// `fill`, which poisons the whole output.
  template <class Poison>
  __device__ void finish(const Poison& fill) {
    stall(Point::kEnd);
    const bool ok = syncBlock();
    admitNextKernel();
    if (!ok) [[unlikely]] {
      poison(*group_.state, number_, fill);
    }
    // Also for the blocks that this grid does not have.
    const uint32_t copy = blockIdx.x + (threadIdx.x * gridDim.x);
    if (copy < kMaxBlocks) {
      storeRelaxed(&group_.state->steps[copy], number_);
    }
  }

 private:
  static constexpr uint32_t kPollsBetweenLooks = 1024;

  // All that a header needs is loaded at once: a second load would delay every small call.
  __device__ Step(const Group& group, Vector failedAndRefusals)
      : group_(group),
        number_(group.state->steps[blockIdx.x] + 1),
        refusals_(failedAndRefusals.high),
        ok_(failedAndRefusals.low == 0) {}

  struct Fill {
    __device__ void operator()() const {
      for (uint32_t i = threadIdx.x; i < output.vectors(); i += blockDim.x) {
        output.store(i, {bits, bits});
      }
    }

    LocalSpan output;
    uint64_t bits;
  };

  __device__ static uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  // A sleep alone may end at once.
  __device__ static void pause(uint64_t milliseconds) {
    for (const uint64_t end = nanoseconds() + (milliseconds * 1'000'000); nanoseconds() < end;) {
      __nanosleep(10'000);
    }
  }

  __device__ Vector* headerIn(Control& receiver, int sender) const {
    return reinterpret_cast<Vector*>(&receiver.headers[number_ % Trail::kLength][sender]);
  }

  __device__ static uint64_t* flagIn(Control& receiver, int sender, Barrier barrier) {
    return &receiver.flags[static_cast<int>(barrier)][blockIdx.x][sender];
  }

  __device__ uint64_t* roundsAt(int receiver, int sender) const {
    return &controlOf(group_, receiver).rounds[blockIdx.x].of[sender];
  }

  __device__ uint64_t tagged(uint64_t payload) const {
    return payload << kTagBits | static_cast<uint16_t>(number_);
  }

  __device__ bool isCurrent(Vector words) const {
    return static_cast<uint16_t>((words.low ^ number_) | (words.high ^ number_)) == 0;
  }

  // The first block to get here waits until the others are done writing, which they soon are, since
  // they see the failure too. Their marks are not releases, which would slow every call that
  // succeeds. So it then pauses, for about a thousand times as long as a store is under way.
  template <class Poison>
  __device__ __noinline__ static void poison(State& state, uint64_t number, Poison fill) {
    auto* poisoned = reinterpret_cast<unsigned long long*>(&state.poisoned);
    const bool first = threadIdx.x == 0 && atomicExch(poisoned, number) != number;
    if (__syncthreads_or(first ? 1 : 0) == 0) {
      return;
    }
    if (threadIdx.x < gridDim.x && threadIdx.x != blockIdx.x) {
      // Only replays that the caller has left unordered can use up this time.
      const uint64_t end = nanoseconds() + 5'000'000'000;
      while (loadAcquire(&state.steps[threadIdx.x]) < number && nanoseconds() < end) {
      }
    }
    __syncthreads();
    pause(2);
    fill();
  }

  const Group& group_;
  uint64_t number_;
  uint64_t refusals_;
  bool ok_;
};

}  // namespace car
