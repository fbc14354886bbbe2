// Why a call failed: a record that a kernel or a CPU rank writes, and its words for people.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

#include "link/wait.h"
#include "plan/signature.h"

namespace car {

enum class Cause : uint8_t {
  kMismatch,
  kTimeout,
  kGone,
  /// The host of `peer` ended the call: it was cancelled or interrupted, or NCCL failed.
  kStopped,
  /// A lookup's kernels have met other indices or offsets than those of `peer`.
  kOtherIndices,
  kBadTiling,
  /// Across hosts, the ranks did not all confirm the same call.
  kUnconfirmed,
  kOtherSplits,
  /// What came from `peer` does not bear the seal of the message that was expected.
  kOtherMessage,
  /// A collective began between a send and its receive.
  kUnreceived,
  /// The two ends of a message have had different numbers of messages between them refused.
  kLostMessage,
};

/// In place of a peer, for a wait that cannot tell whom it is waiting for.
inline constexpr int kSomePeer = 0xffff;

/// Made of whole words, since it is copied between ranks word by word.
struct Failure {
  /// The step that failed, or on the CPU the call, counted from 1. It is written last: 0 means no
  /// failure.
  uint64_t step;
  uint64_t cause;
  /// Who noticed, and whom it blames.
  uint64_t reporter;
  uint64_t peer;
  /// With kTimeout and kGone.
  uint64_t waitedMs;
  /// With kMismatch and kLostMessage: the reporter's call and the peer's.
  Signature ours;
  Signature theirs;
};

std::string describe(const Failure& failure);
std::string describeRefusals(uint64_t rank, uint64_t ours, uint64_t peer, uint64_t theirs);

/// Keeps the first reason that a communicator failed for. Any thread may use it.
class FailureLatch {
 public:
  void set(const std::string& reason);
  bool isSet() const { return set_.load(std::memory_order_acquire); }

  /// Only once `isSet()`.
  const std::string& reason() const { return reason_; }

 private:
  std::mutex mutex_;
  std::string reason_;
  std::atomic<bool> set_{false};
};

}  // namespace car
