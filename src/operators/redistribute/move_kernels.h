// Reduce-scatter, allgather, all-to-all and broadcast in one kernel, over the heaps.
#pragma once

#include "compute/compute.h"
#include "device/workspace.h"
#include "format/pitched_span.h"
#include "operators/redistribute/schedule.h"

namespace car {

struct MoveTask {
  Signature signature;
  /// Without a bias. A move takes only the dtype, for its poison.
  Reduction reduction;
  /// By peer, and empty for the other ranks. A reduction takes only the sizes of `received`.
  PitchedSpan sent[kMaxPeers];
  PitchedSpan received[kMaxPeers];
  /// This rank's part for itself, and where that goes, or the result of a reduction.
  PitchedSpan own;
  PitchedSpan kept;
  /// In vectors: of any rank's parts, or in an uneven all-to-all of this rank's.
  uint32_t longest;
  uint8_t bytePoison;
};

/// Up to `partPushLimit`. It reduces only floating types.
void pushMoves(const Group& group, const MoveTask& task, const MoveSpec& spec, Stream stream);

/// The shares of all ranks add up to 0, or the step fails.
void streamMoves(const Group& group, MoveTask task, const MoveSpec& spec, uint64_t term,
                 Stream stream);

/// The most that a streamed part may have.
size_t streamedPartLimit(int worldSize);

}  // namespace car
