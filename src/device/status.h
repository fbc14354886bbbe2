// The page of pinned host memory through which a rank's kernels and its watchdog talk. On one host,
// the peers' watchdogs see it too.
#pragma once

#include <cstdint>

#include "device/limits.h"
#include "device/records.h"
#include "format/bad_index.h"

namespace car {

/// The watchdog advances `Status::ticks` once in this many milliseconds.
inline constexpr uint64_t kTickMs = 20;

/// How many ranks of one host a Status has room for.
inline constexpr int kWatchedRanks = 64;

/// The peers that a call of NCCL waits for: the other ends of its messages, or without any all.
struct MessagePeers {
  static constexpr int kNone = -1;

  bool areAll() const { return dst == kNone && src == kNone; }
  bool has(int peer) const { return areAll() || peer == dst || peer == src; }

  int dst = kNone;
  int src = kNone;
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): each writer has its own cache lines.
struct Status {
  // Written by hosts, and read by kernels that have waited for a while.

  /// Kernels count their deadlines in these, so pausing a whole job is harmless.
  uint64_t ticks;
  /// One bit for each rank that has died, left or been stopped.
  uint64_t gone;
  /// 1 plus the rank whose host wants all waits ended, or 0.
  uint64_t stoppedBy;
  /// Kernels file no complaint until the host has read the one before.
  uint64_t badIndicesRead;

  // Written by kernels.

  /// The last steps that went into NCCL and came out of it.
  alignas(64) uint64_t ncclEntered;
  uint64_t ncclLeft;
  /// Rises between the exchanges of a long call.
  uint64_t ncclProgress;
  /// The same for sends and receives, which take no step, and the last one's MessagePeers.
  uint64_t messagesEntered;
  uint64_t messagesLeft;
  uint64_t involved;
  /// Of a send and of a receive: the last one's number among those with its peer, and by peer the
  /// last number that has ended well.
  uint64_t messageNumbers[2];
  uint64_t messagesDone[2][kWatchedRanks];
  Failure failure;
  /// The count is written last.
  BadIndex badIndex;
  uint64_t badIndices;
  /// With heaps, every rank's, complete before `failure`. Without, the first is this rank's, and
  /// is kept up to date.
  CallHistory histories[kMaxPeers];

  /// Why this rank's host stopped. Complete before any `stoppedBy` names this rank.
  alignas(64) char reason[1024];
};

}  // namespace car
