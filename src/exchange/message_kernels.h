// The small kernels around a send or a receive that NCCL carries. docs/protocol.md explains them.
#pragma once

#include "device/workspace.h"

namespace car {

/// This rank's counts for one peer and one direction. They are on the GPU, for replays.
struct ChannelCounts {
  uint64_t messages;
  uint64_t refusals;
};

struct MessageEnd {
  /// The counts are null if the call lacks this end.
  ChannelCounts* counts;
  int peer;
  /// These are this rank's call, and the peer's call that would match it.
  Signature ours;
  Signature theirs;
  /// Without heaps, these words travel: the data, the sender's refusals, and a checksum of both.
  uint64_t* words;
  size_t wordCount;
};

struct MessageEnds {
  static constexpr int kSent = 0;
  static constexpr int kReceived = 1;

  MessageEnd at[2];
};

/// Tells the peers this rank's call, or adds the checksum to what it sends. Starts the deadline.
void openMessages(const Group& group, const MessageEnds& ends, MessagePeers involved,
                  Stream stream);

/// Fails the communicator unless the peers have made the matching calls, and NCCL did all its work.
void closeMessages(const Group& group, const MessageEnds& ends, Stream stream);

}  // namespace car
