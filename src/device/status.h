// The pinned host page through which a rank's kernels and watchdog talk. On one host, peers see it.
#pragma once

#include <cstdint>

#include "device/limits.h"
#include "device/records.h"
#include "format/bad_index.h"

namespace car {

/// The watchdog advances `Status::ticks` once in this many milliseconds.
inline constexpr uint64_t kTickMs = 20;

/// A Status has room for this many ranks of one host.
inline constexpr int kWatchedRanks = 64;

/// The peers that an NCCL call waits for: the other ends of its messages, or all if it has none.
struct MessagePeers {
  static constexpr int kNone = -1;

  bool areAll() const { return dst == kNone && src == kNone; }
  bool has(int peer) const { return areAll() || peer == dst || peer == src; }

  int dst = kNone;
  int src = kNone;
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): each writer has its own cache lines.
struct Status {
  // Hosts write these fields, and kernels read them once they have waited for a while.

  /// Kernels count their deadlines in ticks, so pausing a whole job is harmless.
  uint64_t ticks;
  /// This mask has a bit for each rank that has died, left or been stopped.
  uint64_t gone;
  /// This is 1 plus the rank whose host wants all waits ended, or 0.
  uint64_t stoppedBy;
  /// Kernels report no bad index until the host has read the report before.
  uint64_t badIndicesRead;

  // Kernels write these fields.

  /// These are the last step that went into NCCL, and the last that came out of it.
  alignas(64) uint64_t ncclEntered;
  uint64_t ncclLeft;
  /// This count rises between the exchanges of a long call, which restarts the deadline.
  uint64_t ncclProgress;
  /// Sends and receives take no step, so these count them. `involved` is the latest MessagePeers.
  uint64_t messagesEntered;
  uint64_t messagesLeft;
  uint64_t involved;
  /// Index 0 is for sends and 1 for receives. `messageNumbers` has the latest one's number among
  /// those with its peer, and `messagesDone` has, for each peer, the last number that ended well.
  uint64_t messageNumbers[2];
  uint64_t messagesDone[2][kWatchedRanks];
  Failure failure;
  /// `badIndices` counts the reports, and is written after the report itself.
  BadIndex badIndex;
  uint64_t badIndices;
  /// With heaps, these are all ranks' histories, and are complete before `failure` is written.
  /// Without heaps, the first is this rank's history, which is kept up to date.
  CallHistory histories[kMaxPeers];

  /// The reason why this rank's host stopped is complete before any `stoppedBy` names this rank.
  alignas(64) char reason[1024];
};

}  // namespace car
