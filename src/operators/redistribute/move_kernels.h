// Reduce-scatter, allgather, all-to-all and broadcast in one kernel, over the heaps.
#pragma once

#include <optional>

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
  /// The step fails unless all ranks' terms add up to 0.
  TilingChecksum splits;
};

/// Queues a push of parts of up to `partPushLimit` bytes. It reduces only floating types.
void pushMoves(const Group& group, const MoveTask& task, const MoveSpec& spec, Stream stream);

void streamMoves(const Group& group, MoveTask task, const MoveSpec& spec, Stream stream);

/// Queues an uneven all-to-all. Two ranks push their parts for each other if both have at most
/// `pushedBytes`, and otherwise stream them.
void unevenMoves(const Group& group, const MoveTask& task, const MoveSpec& spec,
                 std::optional<size_t> pushedBytes, Stream stream);

/// Queues an all-to-all in which only the first `counts[r]` elements for rank r need arrive. Those
/// counts are in the GPU's memory.
void countedMoves(const Group& group, const MoveTask& task, const int64_t* counts, Stream stream);

/// Returns the most bytes that a streamed part may have.
size_t streamedPartLimit(int worldSize);

}  // namespace car
