// Which round, block and warp of a streamed kernel takes each frame.
#pragma once

#include <algorithm>
#include <cmath>

#include "algorithms/launch_constants.h"
#include "compute/launch.cuh"
#include "device/workspace.h"

namespace car {

/// The division of a message's frames among the rounds, the blocks and their warps.
struct FramePartition {
  template <class Wire>
  static FramePartition of(const Group& group, uint32_t frames, uint32_t maxWarps = kMaxWarps) {
    const uint32_t slice = std::max(divideUp<uint32_t>(frames, group.worldSize), 1U);
    const uint32_t part =
        divideUp(slice, partsFor(group, size_t{frames} * Wire::kVectors * kVectorBytes));
    const uint32_t parts = divideUp(slice, part);
    const uint32_t blocks = blocksFor(group, part);
    // One part is fastest with a warp for each frame. Several parts are bound by the link, which
    // more than one warp for each place in a slice would only crowd.
    const uint32_t workers = divideUp(part, blocks) * (parts > 1 ? 1 : group.worldSize);
    const uint32_t signalling = parts > 1 || workers < maxWarps ? 1 : 0;
    const uint32_t warps =
        std::clamp<uint32_t>(signalling + workers, kMinThreads / kWarp, maxWarps);
    return {frames, slice, part, parts, blocks, warps, signalling};
  }

  /// More parts overlap more of the reads with writes. Between GPUs, where each reads the other,
  /// one part already keeps both directions busy.
  static uint32_t partsFor(const Group& group, size_t bytes) {
    const double best = std::sqrt(static_cast<double>(bytes) / fitted::kBytesForOnePart);
    return group.heapsOnHost ? std::max(static_cast<uint32_t>(std::lround(best)), 1U) : 1;
  }

  static uint32_t blocksFor(const Group& group, uint32_t part) {
    return std::min(
        {part, group.maxBlocks, group.heapsOnHost ? fitted::kStreamedBlocksOnHost : kMaxBlocks});
  }

  Launch launch(const Group& group, Stream stream) const {
    return {blocks, warps * kWarp, stream, group.dependentLaunch};
  }

  /// The first three are lengths in frames. A slice has `parts` parts, and a block `warps` warps.
  uint32_t message;
  uint32_t slice;
  uint32_t part;
  uint32_t parts;
  uint32_t blocks;
  uint32_t warps;
  /// This is 1 if a block's first warp only signals, and takes no frames.
  uint32_t signallingWarps;
};

/// The frames of one part that a warp takes. The part's places are dealt out to the blocks. Each
/// place has a frame in each of `slices` slices, and a block deals those frames out to its warps.
class Jobs {
 public:
  /// A negative part number wraps around, so it has no frames, like a part beyond the last.
  __device__ Jobs(const FramePartition& partition, uint32_t part, uint32_t slices)
      : first_((part * partition.part) + blockIdx.x),
        slices_(slices),
        workers_(partition.warps - partition.signallingWarps),
        number_((threadIdx.x / kWarp) - partition.signallingWarps),
        end_(part < partition.parts && number_ < workers_
                 ? min((part + 1) * partition.part, partition.slice)
                 : 0) {}

  __device__ bool any() const { return place() < end_; }
  __device__ uint32_t place() const { return first_ + (number_ / slices_ * gridDim.x); }
  __device__ int peerIndex() const { return static_cast<int>(number_ % slices_); }

  __device__ Jobs rest() const {
    Jobs later = *this;
    later.number_ += workers_;
    return later;
  }

 private:
  uint32_t first_;
  uint32_t slices_;
  uint32_t workers_;
  uint32_t number_;
  uint32_t end_;
};

}  // namespace car
