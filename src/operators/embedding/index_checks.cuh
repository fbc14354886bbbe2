// The checks that a lookup's kernels make on their indices.
//
// A bad index is reported to this rank's host, and harms only its own rows. Indices that differ
// between ranks, and shards that do not tile their table, fail the step.
#pragma once

#include "compute/launch.cuh"
#include "device/bad_index.cuh"
#include "device/header.cuh"
#include "device/push.cuh"
#include "format/hash.h"
#include "operators/embedding/lookup_kernels.h"

namespace car {

/// Hashes the indices that one thread sees. Ranks with the same indices get the same digests.
class IndexChecker {
 public:
  /// With a `finding`, which starts as zeros, the first bad index goes there and not to the host.
  __device__ explicit IndexChecker(const Group& group, Finding* finding = nullptr)
      : group_(group), finding_(finding) {}

  __device__ void see(int64_t position, int64_t value) {
    const uint32_t low =
        (static_cast<uint32_t>(position) * 0x9e3779b9U) + static_cast<uint32_t>(value);
    digest_ +=
        mix(low ^ (static_cast<uint32_t>(value >> 32) * 0xc2b2ae35U), 0x85ebca6bU) * 0x2c1b3c6dU;
  }

  /// Only a thread's first bad index is reported, since each report reads the host's memory.
  __device__ void reportOnce(const BadIndex& badIndex) {
    if (reported_) {
      return;
    }
    reported_ = true;
    if (finding_ == nullptr) {
      reportBadIndex(group_, badIndex);
    } else if (atomicExch(reinterpret_cast<unsigned long long*>(&finding_->isBad), 1) == 0) {
      finding_->badIndex = badIndex;
    }
  }

  /// The whole warp calls these methods, which sum and reset its threads' digests.
  __device__ uint32_t takeDigest() {
    const uint32_t sum = __reduce_add_sync(~0U, digest_);
    digest_ = 0;
    return sum;
  }

  __device__ void addDigestTo(uint32_t* total) {
    if (const uint32_t sum = takeDigest(); laneInWarp() == 0) {
      atomicAdd(total, sum);
    }
  }

  /// This form is for a staged lookup, which keeps its IndexChecksum in this rank's memory.
  __device__ void addDigestTo(IndexChecksum* checksum) {
    addDigestTo(reinterpret_cast<uint32_t*>(&checksum->digest));
  }

 private:
  const Group& group_;
  Finding* finding_;
  uint32_t digest_ = 0;
  bool reported_ = false;
};

__device__ inline FillOutput poisonOf(const LookupCall& call, DType dtype) {
  return {{call.output.data, static_cast<uint32_t>(call.output.bytes)}, dtype};
}

/// Pushes a block's IndexChecksum to the peers' same block, runs `meanwhile`, and compares theirs.
/// The first warp calls it after the header exchange, so that different calls are reported first.
template <class Meanwhile>
__device__ __forceinline__ void exchangeChecksums(Step& step, const TilingChecksum& tiling,
                                                  uint32_t digest, const Meanwhile& meanwhile) {
  constexpr size_t kSetBytes = sizeof(IndexChecksum) * kMaxBlocks * kMaxPeers;
  const PushSlots<kMaxPeers, HeapMap::kChecksums, kSetBytes> slots(step);
  const Group& group = step.group();
  const int peer = step.thread();
  const uint32_t first = blockIdx.x * kMaxPeers;
  if (step.isPeer(peer)) {
    slots.send(true, group.heapOf(peer), first + group.rank, {digest, tiling.term});
  }
  meanwhile();
  const Vector theirs = step.isPeer(peer) ? slots.receive(peer, first + peer) : Vector{digest, 0};
  if (theirs.low != digest) {
    step.fail(Cause::kOtherIndices, peer);
  }
  checkTiling(step, tiling, theirs.high);
}

}  // namespace car
