// Reduce-scatter, allgather, all-to-all and broadcast in one kernel, over the heaps.
#pragma once

#include "compute/compute.h"
#include "device/workspace.h"
#include "format/pitched_span.h"
#include "operators/redistribute/schedule.h"

namespace car {

struct MoveTask {
  Signature signature;
  /// The reduction has no bias. A move uses only its dtype, for the poison.
  Reduction reduction;
  /// These are by rank, and empty except for peers. A reduction uses only the sizes of `received`.
  PitchedSpan sent[kMaxPeers];
  PitchedSpan received[kMaxPeers];
  /// `own` is this rank's part for itself. That part, or a reduction's result, goes to `kept`.
  PitchedSpan own;
  PitchedSpan kept;
  /// The longest part of any rank (in an uneven all-to-all, of this rank) has this many vectors.
  uint32_t longest;
  uint8_t bytePoison;
};

/// Queues a push of parts of up to `partPushLimit` bytes. It reduces only floating types.
void pushMoves(const Group& group, const MoveTask& task, const MoveSpec& spec, Stream stream);

/// Queues a streamed move. The step fails unless all ranks' checksum `term`s add up to 0.
void streamMoves(const Group& group, MoveTask task, const MoveSpec& spec, uint64_t term,
                 Stream stream);

/// Returns the most bytes that a streamed part may have.
size_t streamedPartLimit(int worldSize);

}  // namespace car
