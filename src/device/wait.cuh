// The slow path of the protocol: when a wait ends without its answer, and who is told of that.
#pragma once

#include "device/access.cuh"
#include "device/workspace.h"

namespace car {

__device__ inline Control& controlOf(const Group& group, unsigned rank) {
  return *reinterpret_cast<Control*>(group.heaps[rank]);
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
  return group.heaps[0] != nullptr;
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
  const auto words = std::bit_cast<FailureWords>(failure);
#pragma unroll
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
__device__ __noinline__ inline void publishHistories(const Group& group, uint64_t step) {
#pragma unroll 1
  for (int i = 0; i < group.worldSize * CallHistory::kLength; ++i) {
    const int rank = i / CallHistory::kLength;
    const int holder = rank == group.rank ? (rank + 1) % group.worldSize : group.rank;
    const Header& header = controlOf(group, holder).headers[i % CallHistory::kLength][rank];
    const uint64_t options = loadRelaxed(&header.options);
    if (options != 0) {
      publish(group.status->histories[rank], step + static_cast<int16_t>(options - step),
              {options >> kTagBits, loadRelaxed(&header.count) >> kTagBits,
               loadRelaxed(&header.refusals) >> kTagBits});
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
  for (int peer = 0; hasHeaps(group) && peer < group.worldSize; ++peer) {
    publish(controlOf(group, peer).aborts[group.rank], failure);
  }
  // A peer that reads what is written to this rank's input from here on also sees the abort.
  fenceAcquireRelease();
}

__device__ __noinline__ inline void blame(const Group& group, uint64_t step, Cause cause, int peer,
                                          uint64_t waitedMs = 0, Signature ours = {},
                                          Signature theirs = {}) {
  report(group, {step, static_cast<uint64_t>(cause), static_cast<uint64_t>(group.rank),
                 static_cast<uint64_t>(peer), waitedMs, ours, theirs});
}

__device__ __noinline__ inline void adopt(const Group& group, const Failure& theirs) {
  FailureWords words;
#pragma unroll
  for (int word = 0; word < kFailureWords; ++word) {
    words[word] = loadRelaxed(&reinterpret_cast<const FailureWords&>(theirs)[word]);
  }
  report(group, std::bit_cast<Failure>(words));
}

/// Whether `peer` has given up on this step or an earlier one. If so, this rank fails too.
__device__ inline bool followAbort(const Group& group, uint64_t step, int peer) {
  const Failure& theirs = ownControl(group).aborts[peer];
  const uint64_t failedAt = loadAcquire(&theirs.step);
  if (failedAt == 0 || failedAt > step) {
    return false;
  }
  adopt(group, theirs);
  return true;
}

/// Whether this rank, a peer or a host has failed the step. If so, this rank has failed too.
__device__ __noinline__ inline bool isAborted(const Group& group, uint64_t step) {
  if (loadRelaxed(&group.state->failed) == State::kReported) {
    return true;
  }
  for (int peer = 0; hasHeaps(group) && peer < group.worldSize; ++peer) {
    if (followAbort(group, step, peer)) {
      return true;
    }
  }
  const uint64_t stoppedBy = loadAcquire(&group.status->stoppedBy);
  if (stoppedBy != 0) {
    blame(group, step, Cause::kStopped, static_cast<int>(stoppedBy - 1));
  }
  return stoppedBy != 0;
}

/// The parts of the Status that a wait needs.
struct StatusView {
  uint32_t ticks;
  uint8_t gone;
  /// This is false while another thread is reading the Status, and once the step has failed.
  bool isCurrent;
};

/// Reads of the host's page queue up, and a grid in which all threads read it would notice a late
/// peer's data hundreds of microseconds late. So one thread looks for aborts and reads the page
/// once in a millisecond, and the others use its copy.
__device__ inline StatusView viewStatus(const Group& group, uint64_t step) {
  constexpr uint64_t kInterval = 1'000'000;
  StatusCache& cache = group.state->cachedStatus;
  const uint64_t claimedAt = loadRelaxed(&cache.claimedAt);
  const uint64_t readAt = loadAcquire(&cache.readAt);
  const uint64_t now = nanoseconds();
  const auto unpacked = [](uint64_t value, bool isCurrent) {
    return StatusView{static_cast<uint32_t>(value >> 8), static_cast<uint8_t>(value), isCurrent};
  };
  if (now - claimedAt < kInterval ||
      atomicCAS(reinterpret_cast<unsigned long long*>(&cache.claimedAt), claimedAt, now) !=
          claimedAt) {
    return unpacked(loadAcquire(&cache.value), now - readAt < 2 * kInterval);
  }
  const uint64_t ticks = loadRelaxed(&group.status->ticks);
  if (isAborted(group, step)) {
    return {};
  }
  const uint64_t value = ticks << 8 | static_cast<uint8_t>(loadAcquire(&group.status->gone));
  storeRelease(&cache.value, value);
  storeRelease(&cache.readAt, now);
  return unpacked(value, true);
}

/// What one wait remembers between its deadline checks.
struct WaitState {
  /// This is the tick of the first deadline check, or the tick after. It is 0 before that check.
  uint32_t since = 0;
  /// These are the low bits of the tick of the last check at which no peer was known to be gone.
  uint16_t wholeAt = 0;
  /// This mask has the peers that were gone at the last check.
  uint8_t gone = 0;
  bool over = false;
};

/// A wait that cannot name the late rank lasts this much longer, so that one that can ends first.
/// Once any peer is gone, a wait for kSomePeer lasts only this long: that may have been the sender.
inline constexpr int kGraceTicks = 100;

/// A peer that has arrived in the background sends nothing until all others have arrived too.
__device__ inline bool mayBeLate(const Group& group, uint64_t step, int peer) {
  return peer != kSomePeer &&
         (!hasHeaps(group) || loadRelaxed(&ownControl(group).arrivals[peer]) != step);
}

__device__ __noinline__ inline WaitState checkDeadline(const Group& group, uint64_t step,
                                                       int awaited, WaitState wait) {
  const StatusView status = viewStatus(group, step);
  wait.over = loadRelaxed(&group.state->failed) == State::kReported;
  if (wait.over || !status.isCurrent) {
    return wait;
  }
  const uint32_t now = status.ticks;
  wait.since = wait.since != 0 ? wait.since : now | 1U;
  wait.wholeAt = wait.gone != 0 ? wait.wholeAt : static_cast<uint16_t>(now);
  wait.over = true;
  const int waited = max(static_cast<int>(now - wait.since), 0);
  const bool named = awaited != kSomePeer;
  const int overdue = waited - static_cast<int>(group.timeoutTicks);
  const bool late = overdue > kGraceTicks || (overdue > 0 && mayBeLate(group, step, awaited));
  const bool graceIsOver = late || static_cast<uint16_t>(now - wait.wholeAt) > kGraceTicks;
  // A peer may answer and then leave. So it must have been gone before the polls that failed.
  if (named ? (wait.gone >> awaited & 1) != 0 : wait.gone != 0 && graceIsOver) {
    blame(group, step, Cause::kGone, named ? awaited : __ffs(wait.gone) - 1, waited * kTickMs);
  } else if (late) {
    blame(group, step, Cause::kTimeout, awaited, group.timeoutMs);
  } else {
    wait.gone = status.gone;
    wait.over = false;
  }
  return wait;
}

}  // namespace car
