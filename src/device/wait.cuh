// The slow path of the protocol: when a wait ends without its answer, and who is told of that.
//
// The registers of this code are lost to every kernel that waits, whose own values must survive the
// call. So its loops are not unrolled, and a function calls `report` only as its last act.
#pragma once

#include "device/access.cuh"
#include "device/workspace.h"

namespace car {

__device__ inline Control& controlOf(const Group& group, int rank) {
  return *reinterpret_cast<Control*>(group.heapOf(rank));
}

__device__ inline Control& ownControl(const Group& group) {
  return *reinterpret_cast<Control*>(group.ownHeap);
}

__device__ inline Vector* areaIn(std::byte* heap, size_t offset) {
  return reinterpret_cast<Vector*>(heap + offset);
}

__device__ inline uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

__device__ inline bool hasHeaps(const Group& group) {
  return group.ownHeap != nullptr;
}

/// A kernel is compiled for a capacity of 2, 4 or 8 ranks. Every group of that capacity has the
/// lower half of them, so only the upper half needs a comparison at run time.
template <int kCapacity>
__device__ bool hasRank(const Group& group, int rank) {
  return rank <= kCapacity / 2 || rank < group.worldSize;
}

inline constexpr int kFailureWords = sizeof(Failure) / sizeof(uint64_t);

/// The first word is `step`, which is published last.
using FailureWords = std::array<uint64_t, kFailureWords>;

__device__ inline void publish(Failure& target, const Failure& failure) {
  const auto& words = reinterpret_cast<const FailureWords&>(failure);
#pragma unroll 1
  for (int word = 1; word < kFailureWords; ++word) {
    storeRelaxed(&reinterpret_cast<FailureWords&>(target)[word], words[word]);
  }
  storeRelease(&target.step, failure.step);
}

__device__ inline void publish(CallHistory& history, uint64_t step, const Signature& call) {
  CallHistory::Entry& entry = history.at[step % CallHistory::kLength];
  storeRelaxed(&entry.call.options, call.options);
  storeRelaxed(&entry.call.count, call.count);
  storeRelaxed(&entry.call.refusals, call.refusals);
  storeRelaxed(&entry.number, step);
}

/// Gives the host the last headers of all ranks. This rank's own headers are in a peer's heap.
__device__ inline void publishHistories(const Group& group, uint64_t step) {
#pragma unroll 1
  for (int i = 0; i < group.worldSize * CallHistory::kLength; ++i) {
    const int rank = i / CallHistory::kLength;
    const int holder = rank == group.rank ? (rank + 1) % group.worldSize : group.rank;
    const Header& header = controlOf(group, holder).headers[i % CallHistory::kLength][rank];
    const uint64_t options = loadRelaxed(&header.options);
    if (options != 0) {
      publish(group.status->histories[rank],
              step + static_cast<int16_t>((options >> kCountBits) - step),
              {withoutTag(options), withoutTag(loadRelaxed(&header.count)),
               withoutTag(loadRelaxed(&header.refusals))});
    }
  }
}

/// Fails the communicator. The first failure goes to the host and to all peers.
__device__ __noinline__ inline void report(const Group& group, const Failure& failure) {
  if (atomicExch(reinterpret_cast<unsigned long long*>(&group.state->failed), State::kReported) ==
      State::kReported) {
    return;
  }
  if (hasHeaps(group)) {
    publishHistories(group, failure.step);
  }
  publish(group.status->failure, failure);
#pragma unroll 1
  for (int peer = 0; hasHeaps(group) && peer < group.worldSize; ++peer) {
    publish(controlOf(group, peer).aborts[group.rank], failure);
  }
  // A peer that reads what is written to this rank's input from here on also sees the abort.
  fenceAcquireRelease();
}

__device__ inline Failure failureOf(const Group& group, uint64_t step, Cause cause, int peer,
                                    uint64_t waitedMs = 0, Signature ours = {},
                                    Signature theirs = {}) {
  return {step,
          static_cast<uint64_t>(cause),
          static_cast<uint64_t>(group.rank),
          static_cast<uint64_t>(peer),
          waitedMs,
          ours,
          theirs};
}

__device__ __noinline__ inline void blame(const Group& group, uint64_t step, Cause cause, int peer,
                                          Signature ours = {}, Signature theirs = {}) {
  report(group, failureOf(group, step, cause, peer, 0, ours, theirs));
}

/// Whether `peer` has given up on this step or an earlier one. If so, `found` gets its record.
__device__ inline bool findAbortOf(const Group& group, uint64_t step, int peer, Failure& found) {
  const Failure& theirs = ownControl(group).aborts[peer];
  const uint64_t failedAt = loadAcquire(&theirs.step);
  if (failedAt == 0 || failedAt > step) {
    return false;
  }
#pragma unroll 1
  for (int word = 0; word < kFailureWords; ++word) {
    reinterpret_cast<FailureWords&>(found)[word] =
        loadRelaxed(&reinterpret_cast<const FailureWords&>(theirs)[word]);
  }
  return true;
}

/// Whether any peer or host has failed the step. If so, `found` gets the reason.
__device__ inline bool findAbort(const Group& group, uint64_t step, Failure& found) {
#pragma unroll 1
  for (int peer = 0; hasHeaps(group) && peer < group.worldSize; ++peer) {
    if (findAbortOf(group, step, peer, found)) {
      return true;
    }
  }
  const uint64_t stoppedBy = loadAcquire(&group.status->stoppedBy);
  if (stoppedBy != 0) {
    found = failureOf(group, step, Cause::kStopped, static_cast<int>(stoppedBy - 1));
  }
  return stoppedBy != 0;
}

/// Whether `peer` has given up on this step or an earlier one. If so, this rank fails too.
__device__ __noinline__ inline bool followAbort(const Group& group, uint64_t step, int peer) {
  Failure found;
  if (!findAbortOf(group, step, peer, found)) {
    return false;
  }
  report(group, found);
  return true;
}

__device__ inline bool hasReported(const Group& group) {
  return loadRelaxed(&group.state->failed) == State::kReported;
}

/// Whether this rank, a peer or a host has failed the step. If so, this rank has failed too.
__device__ __noinline__ inline bool isAborted(const Group& group, uint64_t step) {
  if (hasReported(group)) {
    return true;
  }
  Failure found;
  if (!findAbort(group, step, found)) {
    return false;
  }
  report(group, found);
  return true;
}

/// The parts of the Status that a wait needs.
struct StatusView {
  uint32_t ticks;
  uint8_t gone;
  /// This is false while another thread is reading the Status.
  bool isCurrent;
  bool hasFoundAbort;
};

/// Reads of the host's page queue up, and a grid in which all threads read it would notice a late
/// peer's data hundreds of microseconds late. So one thread looks for aborts and reads the page
/// once in a millisecond, and the others use its copy.
__device__ inline StatusView viewStatus(const Group& group, uint64_t step, Failure& abort) {
  constexpr uint64_t kInterval = 1'000'000;
  StatusCache& cache = group.state->cachedStatus;
  const uint64_t claimedAt = loadRelaxed(&cache.claimedAt);
  const uint64_t readAt = loadAcquire(&cache.readAt);
  const uint64_t now = nanoseconds();
  const auto unpacked = [](uint64_t value, bool isCurrent) {
    return StatusView{static_cast<uint32_t>(value >> 8), static_cast<uint8_t>(value), isCurrent,
                      false};
  };
  if (now - claimedAt < kInterval ||
      atomicCAS(reinterpret_cast<unsigned long long*>(&cache.claimedAt), claimedAt, now) !=
          claimedAt) {
    return unpacked(loadAcquire(&cache.value), now - readAt < 2 * kInterval);
  }
  const uint64_t ticks = loadRelaxed(&group.status->ticks);
  if (findAbort(group, step, abort)) {
    return {.hasFoundAbort = true};
  }
  const uint64_t value = ticks << 8 | static_cast<uint8_t>(loadAcquire(&group.status->gone));
  storeRelease(&cache.value, value);
  storeRelease(&cache.readAt, now);
  return unpacked(value, true);
}

/// What one wait remembers between its deadline checks.
struct WaitState {
  /// This is the tick of the first deadline check, or the tick after. It is 0 before that check.
  uint32_t since;
  /// These are the low bits of the tick of the last check at which no peer was known to be gone.
  uint16_t wholeAt;
  /// This mask has the peers that were gone at the last check.
  uint16_t gone;
};

/// A waiting kernel keeps its WaitState as one word, which starts as 0. Otherwise the compiler
/// would take the fields apart, and set each of them, before the first poll.
using PackedWait = uint64_t;

inline constexpr PackedWait kWaitIsOver = ~PackedWait{0};

/// A wait that cannot name the late rank lasts this much longer, so that one that can ends first.
/// Once any peer is gone, a wait for kSomePeer lasts only this long: that may have been the sender.
inline constexpr int kGraceTicks = 100;

/// A peer that has arrived in the background sends nothing until all others have arrived too.
__device__ inline bool mayBeLate(const Group& group, uint64_t step, int peer) {
  return peer != kSomePeer &&
         (!hasHeaps(group) || loadRelaxed(&ownControl(group).arrivals[peer]) != step);
}

__device__ __noinline__ inline PackedWait checkDeadline(const Group& group, uint64_t step,
                                                        int awaited, PackedWait packed) {
  if (hasReported(group)) {
    return kWaitIsOver;
  }
  Failure failure;
  if (const StatusView status = viewStatus(group, step, failure); !status.hasFoundAbort) {
    if (!status.isCurrent) {
      return packed;
    }
    const auto wait = std::bit_cast<WaitState>(packed);
    const uint32_t now = status.ticks;
    const uint32_t since = wait.since != 0 ? wait.since : now | 1U;
    const uint16_t wholeAt = wait.gone != 0 ? wait.wholeAt : static_cast<uint16_t>(now);
    const int waited = max(static_cast<int>(now - since), 0);
    const bool named = awaited != kSomePeer;
    const int overdue = waited - static_cast<int>(group.timeoutTicks);
    const bool late = overdue > kGraceTicks || (overdue > 0 && mayBeLate(group, step, awaited));
    const bool graceIsOver = late || static_cast<uint16_t>(now - wholeAt) > kGraceTicks;
    // A peer may answer and then leave. So it must have been gone before the polls that failed.
    if (named ? (wait.gone >> awaited & 1) != 0 : wait.gone != 0 && graceIsOver) {
      const int peer = named ? awaited : __ffs(wait.gone) - 1;
      failure = failureOf(group, step, Cause::kGone, peer, waited * kTickMs);
    } else if (late) {
      failure = failureOf(group, step, Cause::kTimeout, awaited, group.timeoutMs);
    } else {
      return std::bit_cast<PackedWait>(WaitState{since, wholeAt, status.gone});
    }
  }
  report(group, failure);
  return kWaitIsOver;
}

}  // namespace car
