// What kernels, peers and the host tell each other about calls and about their failures.
#pragma once

#include <cstdint>

#include "format/numeric.h"

namespace car {

/// A call's digest takes these bits of `Signature::options`.
inline constexpr int kDigestShift = 20;
inline constexpr int kDigestBits = 28;

/// What identifies a call. Each word fits in 48 bits, which leaves room for a tag beside it.
struct Signature {
  /// This word has the operator and its options. A rank whose communicator has failed sends 0.
  uint64_t options;
  uint64_t count;
  /// The rank has had this many calls refused.
  uint64_t refusals;

  /// Mixes in a digest of what only a kernel can see, such as a lookup's indices.
  CAR_INLINE void addToDigest(uint32_t digest) {
    options ^= uint64_t{digest >> (32 - kDigestBits)} << kDigestShift;
  }

  CAR_INLINE bool operator==(const Signature& other) const {
    return options == other.options && count == other.count && refusals == other.refusals;
  }
};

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
  /// What came from `peer` does not bear the checksum of the message that was expected.
  kOtherMessage,
  /// A collective began between a send and its receive.
  kUnreceived,
  /// The two ends of a message have had different numbers of messages between them refused.
  kLostMessage,
};

/// This value stands in for the peer when a wait cannot tell whom it is waiting for.
inline constexpr int kSomePeer = 0xffff;

/// Why a call failed. It is made of whole words, since it is copied between ranks word by word.
struct Failure {
  /// The number, from 1, of the failed step or CPU call. It is written last: 0 means no failure.
  uint64_t step;
  uint64_t cause;
  /// The reporter is the rank that noticed the failure, and the peer is the rank that it blames.
  uint64_t reporter;
  uint64_t peer;
  /// The time waited is set only for kTimeout and kGone.
  uint64_t waitedMs;
  /// For kMismatch, these are the reporter's call and the peer's. kLostMessage sets the refusals.
  Signature ours;
  Signature theirs;
};

/// A rank's last calls, in a ring that others may read while it is written.
struct CallHistory {
  static constexpr int kLength = 16;

  struct Entry {
    /// Calls are numbered from 1. The number is written last.
    uint64_t number;
    Signature call;
  };

  /// A call's place is its number modulo the length.
  Entry at[kLength];
};

}  // namespace car
