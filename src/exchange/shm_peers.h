// What the CPU ranks of a host know of each other's calls and failures, and how one waits for
// another.
#pragma once

#include <atomic>
#include <mutex>

#include "device/hooks.h"
#include "exchange/exchange.h"
#include "link/failure.h"
#include "link/neighbours.h"

namespace car {

/// A word in shared memory, on which other processes may sleep.
struct Signal {
  /// After `value` has changed.
  void wake();

  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;
};

/// A rank's part of the heap is its desk, and then its room.
class ShmPeers {
 public:
  /// Collective.
  ShmPeers(Neighbours& neighbours, Patience patience, size_t roomBytes);

  int rank() const { return rank_; }
  int worldSize() const { return static_cast<int>(heap_.parts.size()); }
  size_t workspaceBytes() const { return heap_.bytes; }
  std::byte* roomOf(int rank) const;

  /// Where `peer` sees something in this rank's room.
  uintptr_t addressFor(int peer, const std::byte* own) const {
    return heap_.seenAt[peer] + (own - heap_.parts[rank_].get());
  }

  /// Adds a call to this rank's last ones.
  void announce(const Signature& signature);

  /// Of the collectives, which all ranks take together.
  uint64_t step() const { return step_.load(std::memory_order_relaxed); }
  void nextStep() { step_.store(step() + 1, std::memory_order_relaxed); }

  /// Returns once `signal` differs from `seen`. Meanwhile `look(the time so far)` may throw. A
  /// timeout blames `peer`.
  void await(Signal& signal, uint32_t seen, int peer, const std::function<void(Seconds)>& look);

  /// Fails as `peer` has, if that was by the end of `step`.
  void throwIfPeerFailed(int peer, uint64_t step);

  /// Likewise, or else if it has left while `isAwaited()`.
  void throwIfPeerIsLost(int peer, uint64_t step, Seconds waited,
                         const std::function<bool()>& isAwaited);

  [[noreturn]] void disagree(int peer, const Signature& ours, const Signature& theirs,
                             Cause cause = Cause::kMismatch);

  /// Fails this rank, and the peers that wait for it. Any thread may call it.
  void stop(const std::string& reason);

  void throwIfFailed() const;

 private:
  struct RankRecord;

  RankRecord& recordOf(int rank) const;
  Failure blame(Cause cause, int peer, Seconds waited = {}) const;
  void record(const Failure& failure, const std::string& reason);
  [[noreturn]] void fail(const Failure& failure);

  const Roster& roster_;
  Patience patience_;
  int rank_;
  Heap heap_;
  std::atomic<uint64_t> step_{kHasHooks ? hooks.steps : 0};
  std::atomic<uint64_t> calls_{0};
  FailureLatch failure_;
  std::once_flag published_;
};

}  // namespace car
