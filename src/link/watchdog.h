// The host thread that watches a GPU communicator. It keeps time for the kernels, tells them of
// dead peers, and ends NCCL's kernels at the deadline, which our kernels do by themselves. It never
// calls CUDA, which may be blocked by the very kernel that it has to end.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "link/failure.h"
#include "link/memory.h"
#include "link/nccl_link.h"
#include "link/roster.h"

namespace car {

class Watchdog {
 public:
  /// A peer may finish its part of an NCCL call and exit, just before this rank finishes its own.
  static constexpr Seconds kGraceForGonePeer{2};

  /// `pages` has each rank's Status; across hosts only this rank's is set. `roster` and `nccl` may
  /// be null, and otherwise outlive the watchdog.
  Watchdog(int rank, std::vector<Mapping> pages, bool hasHeaps, Seconds timeout,
           const Roster* roster, NcclLink* nccl);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Fails the communicator from the host, and ends its kernels' waits.
  void stop(const std::string& reason);

  /// Makes a failure also stop `part`, whose kernels run within our steps. `part` must outlive us.
  void passFailureTo(Watchdog& part);

  /// Works like `stop`, and also ends NCCL's kernels now. NCCL's errors name no rank, so if a rank
  /// is lost, that is reported in place of `error`.
  void stopNcclFor(const std::string& error, MessagePeers involved);

  /// Throws Error if a kernel or the host has failed the communicator.
  void throwIfFailed();

  /// Throws std::out_of_range, once, if a kernel has reported a bad index.
  void throwIfBadIndex();

  /// Fails the communicator, and throws, if a peer has died, left or stopped.
  void throwIfAnyIsLost(Seconds waited, MessagePeers involved);

  /// Whether the ranks have each other's pages.
  bool seesPeers() const { return roster_ != nullptr; }
  bool hasStopped(int rank) const;

  static uint64_t ticksIn(Seconds timeout);

 private:
  Status& page(int rank) const { return *reinterpret_cast<Status*>(pages_[rank].get()); }
  void stopNccl(const std::string& reason);
  std::string whoIsLost(Seconds waited, MessagePeers involved) const;
  std::string whoHasFailed(MessagePeers involved) const;
  bool hasFailed();
  /// Returns why the host of `peer`, whom a kernel has blamed, has stopped, or null if unknown.
  const char* whyStopped(int peer) const;
  std::string lastCalls();
  void run();
  /// Marks the peers that are gone or stopped, and returns whether any of them is `involved`.
  bool markGonePeers(MessagePeers involved);
  MessagePeers involvedNow() const;
  void watchNccl(bool anyGone, MessagePeers involved);
  std::string whoIsLate(uint64_t step, MessagePeers involved) const;

  int rank_;
  std::vector<Mapping> pages_;
  bool hasHeaps_;
  Seconds timeout_;
  const Roster* roster_;
  NcclLink* nccl_;
  FailureLatch failure_;
  std::once_flag published_;
  std::mutex badIndexMutex_;
  std::once_flag traced_;
  std::string lastCalls_;

  /// These say where NCCL stood at the last tick, and for how many ticks it has stood there.
  uint64_t position_ = 0;
  uint64_t stalledTicks_ = 0;
  uint64_t ticksSinceGone_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool quit_ = false;
  std::atomic<Watchdog*> part_ = nullptr;
  std::thread thread_;
};

}  // namespace car
