// Pulling: a rank reads its peers' inputs between an opening and a closing barrier. An input that
// peers cannot reach is first copied to its rank's staging area.
#pragma once

#include "device/barrier.cuh"
#include "device/header.cuh"

namespace car {

/// Copies this thread's `range` of the `count` vectors from `begin` on to the same place in
/// `staging`. `loadIf(wanted, index)` gives each vector.
template <class LoadIf>
__device__ __forceinline__ void stage(const LoadIf& loadIf, Vector* staging, ThreadRange range,
                                      uint32_t begin, uint32_t count) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (; range.lead < count; range = range.after(kBatch)) {
    Vector values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      values[k] = loadIf(range.at(k) < count, begin + range.at(k));
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (range.at(k) < count) {
        staging[begin + range.at(k)] = values[k];
      }
    }
  }
}

/// Where each rank's input is. A kernel keeps these pointers in shared memory.
using InputPointers = const Vector* [kMaxPeers];

/// The opening barrier keeps a rank from reading an input that is incomplete, or that belongs to
/// another call. The first warp exchanges the headers, which is enough for an input that is read in
/// place. The second exchanges flags: a staged input is complete block by block, and any flag shows
/// that the peer's block is running, so that the next kernel may start. Returns `step.ok()`.
__device__ __forceinline__ bool openInputs(Step& step, const Signature& signature,
                                           const PeerInput& own, InputPointers& inputs) {
  const int rank = step.thread();
  const auto seenBy = [&](int reader) { return reinterpret_cast<Vector*>(own.seenAt[reader]); };
  const HeaderExchange<InputAddress> headers(step, signature);
  if (step.isPeer(rank)) {
    headers.send({seenBy(rank)});
  }
  if (own.staged) {
    __syncthreads();
  }
  if (const int peer = rank - kWarp; step.isPeer(peer)) {
    barrierWith(step, peer, Barrier::kOpening, own.staged ? Publish::kWrites : Publish::kNothing);
  } else if (step.isPeer(rank)) {
    inputs[rank] = headers.receive().input;
  } else if (rank == step.group().rank) {
    inputs[rank] = seenBy(rank);
  }
  const bool ok = step.sync();
  step.stall(Point::kRead);
  return ok;
}

/// A peer that has given up no longer guards its input, so what was read from it may be wrong. This
/// fails the step in that case, and runs `meanwhile` while its load is in flight. Heaps on the host
/// need no check: they hold only copies, which a failed rank never writes again.
template <class Meanwhile>
__device__ __forceinline__ void checkForAbort(Step& step, int peer, const Meanwhile& meanwhile) {
  const Group& group = step.group();
  const bool checks = step.isPeer(peer) && !group.heapsOnHost && step.keeps(Guard::kAbortCheck);
  const uint64_t abortedAt = checks ? loadRelaxed(&ownControl(group).aborts[peer].step) : 0;
  meanwhile();
  if (abortedAt != 0) [[unlikely]] {
    step.failWith(peer);
  }
}

/// The closing barrier keeps a rank from overwriting an input that a peer is still reading. It also
/// publishes the block's writes, so `readResults` may read those of the peers' blocks.
template <class ReadResults>
__device__ __forceinline__ void closeInputs(Step& step, const ReadResults& readResults) {
  __syncthreads();
  barrierWith(step, step.thread(), Barrier::kClosing);
  if (step.sync()) {
    // The check follows the barrier, since a peer's result may come from a third rank's input.
    checkForAbort(step, step.thread(), readResults);
  }
}

/// This form is for a block that has only read, and has used what it read. `finish` must follow.
/// A thread whose peer has read nothing of this rank's, nor this rank of the peer's, may skip it.
__device__ __forceinline__ void closeReads(Step& step, bool meetsPeer = true) {
  __syncthreads();
  barrierWith(step, meetsPeer ? step.thread() : -1, Barrier::kClosing, Publish::kNothing);
  checkForAbort(step, step.thread() - kWarp, [] {});
}

}  // namespace car
