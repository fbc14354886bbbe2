// 1. Each rank copies its pieces to its staging area, and tells each peer where its piece is.
// 2. After the opening barrier, each rank copies its pieces out of the peers' staging areas.
// 3. The closing barrier frees those.

#include "exchange/peer_exchange.h"

#include "compute/launch.cuh"
#include "device/pull.cuh"

namespace car {
namespace {

struct Copies {
  Piece outgoing[kMaxPeers];
  /// Where each outgoing piece is copied to, or null.
  std::byte* copyTo[kMaxPeers];
  Piece incoming[kMaxPeers];
};

__device__ void fetch(const Vector* source, const LocalSpan& to) {
  constexpr int kBatch = 4;
  const uint32_t stride = threadsInGrid();
  for (uint32_t first = threadInGrid(); first < to.vectors(); first += kBatch * stride) {
    Vector values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const uint32_t i = first + (k * stride);
      values[k] = loadRelaxedOr(i < to.vectors(), source + i, {});
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (const uint32_t i = first + (k * stride); i < to.vectors()) {
        to.store(i, values[k]);
      }
    }
  }
}

__device__ LocalSpan spanOf(const Piece& piece) {
  return {piece.data, static_cast<uint32_t>(piece.bytes)};
}

__global__ __launch_bounds__(kMaxThreads, 2) void allToAllKernel(CAR_PARAMETER Group group,
                                                                 CAR_PARAMETER Signature signature,
                                                                 CAR_PARAMETER PeerInput peerInput,
                                                                 CAR_PARAMETER Copies copies) {
  __shared__ InputPointers inputs;
  Step step(group);
  step.stall(Point::kSend);
  for (int rank = 0; step.ok() && rank < group.worldSize; ++rank) {
    if (auto* to = reinterpret_cast<Vector*>(copies.copyTo[rank])) {
      const LocalSpan piece = spanOf(copies.outgoing[rank]);
      stage([&](bool wanted, uint32_t i) { return wanted ? piece.load(i) : Vector{}; }, to,
            ThreadRange::flat(), 0, piece.vectors());
    }
  }
  if (openInputs(step, signature, peerInput, inputs)) {
    for (int peerIndex = 0; peerIndex + 1 < group.worldSize; ++peerIndex) {
      const int peer = group.peerAt(peerIndex);
      fetch(inputs[peer], spanOf(copies.incoming[peer]));
    }
    closeReads(step);
  }
  step.finish();
}

__global__ void meetKernel(CAR_PARAMETER Group group, Signature signature) {
  Step step(group);
  HeaderExchange(step, signature).exchange();
  step.finish();
}

// This kernel takes no step, so a rank may queue it whether or not its peers do. A peer that does
// not is heard from through its header of the coming step.
__global__ void awaitPeersKernel(CAR_PARAMETER Group group) {
  Step step(group);
  if (const int peer = step.thread(); step.isPeer(peer) && step.ok()) {
    storeRelaxed(&controlOf(group, peer).arrivals[group.rankAt(peer)], step.number());
    const HeaderExchange headers(step, {});
    const uint64_t* arrival = &ownControl(group).arrivals[peer];
    step.await([&] { return loadRelaxed(arrival) == step.number() || headers.hasArrived(); },
               [&] { return peer; });
  }
}

// Queues a step of headers alone. Once it ends, all peers' earlier kernels have ended.
void meetPeers(const Group& group, const Signature& signature, Stream stream) {
  launch<meetKernel, kForGroupsWithHeaps>({1, kMinThreads, stream}, group, signature);
}

}  // namespace

void awaitPeers(const Group& group, Stream stream) {
  launch<awaitPeersKernel, kForGroupsWithHeaps>({1, kWarp, stream}, group);
}

// Ordinary loads from the host's memory might be served from this GPU's cache.
Piece PeerExchange::window() const {
  return group_.heapsOnHost ? Piece{} : Piece{group_.ownHeap + HeapMap::kStaging, kChunkBytes};
}

void PeerExchange::readWindows(const std::function<void(std::span<const std::byte* const>)>& read) {
  const std::byte* windows[kMaxPeers];
  for (int rank = 0; rank < group_.worldSize; ++rank) {
    windows[rank] = group_.heapOf(rank) + HeapMap::kStaging;
  }
  // No window is read before it is complete, or overwritten while it is read.
  meetPeers(group_, signature_, stream_);
  read({windows, static_cast<size_t>(group_.worldSize)});
  meetPeers(group_, signature_, stream_);
}

void PeerExchange::allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                            ReadInPlace /*inPlace*/) {
  Copies copies{};
  PeerInput peerInput = staging_;
  const Piece* staged = nullptr;
  size_t offset = 0;
  for (int rank = 0; rank < group_.worldSize; ++rank) {
    if (incoming[rank].data == nullptr) {
      incoming[rank].data = inbox_.data + (rank * maxPieceBytes());
    }
    const Piece& sent = copies.outgoing[rank] = outgoing[rank];
    copies.incoming[rank] = incoming[rank];
    if (rank == group_.rank) {
      copies.copyTo[rank] = sent.data == incoming[rank].data ? nullptr : incoming[rank].data;
      continue;
    }
    // A piece that goes to all is staged once.
    if (staged == nullptr || staged->data != sent.data || staged->bytes != sent.bytes) {
      staged = &sent;
      offset = rank * maxPieceBytes();
      copies.copyTo[rank] = group_.ownHeap + HeapMap::kStaging + offset;
    }
    peerInput.seenAt[rank] += offset;
  }
  // Pieces differ in size between ranks, and grids must not.
  launch<allToAllKernel, kForGroupsWithHeaps>({group_.maxBlocks, kMaxThreads, stream_}, group_,
                                              signature_, peerInput, copies);
}

}  // namespace car
