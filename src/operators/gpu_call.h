// The context in which a GPU call is queued, and its ways to the peers: the heaps or NCCL.
#pragma once

#include "exchange/nccl_exchange.h"
#include "operators/descriptor.h"
#include "operators/gpu_resources.h"

namespace car {

struct GpuCall {
  using Task = std::function<void()>;

  /// Queues a staged form on the call's route. `poison` follows what `body` queues.
  void inSteps(const Task& poison, const std::function<void(const Steps&)>& body) const;

  /// Queues a step that NCCL carries. `poison` follows what `body` queues.
  void overNccl(const Task& poison, const std::function<void(NcclExchange&)>& body) const;

  NcclExchange ncclExchange(MessagePeers involved) const {
    return {*resources.nccl, *resources.watchdog, group, resources.inbox, involved, stream,
            capturing};
  }

  /// `end` follows `body`, which calls NCCL. If `body` throws, NCCL is stopped first.
  void guardNccl(MessagePeers involved, const Task& body, const Task& end) const;

  /// A call in the background waits for its peers with one block, before its grid takes up the GPU.
  /// A step over the heaps must follow, so nothing may refuse the call after this.
  void awaitPeersInBackground() const;

  void poisonIfFailed(const Layout& output) const;

  /// Says where each rank sees an `offset` in this rank's heap.
  PeerInput inHeap(size_t offset, bool staged) const;

  /// Returns a part of this call that has other resources, other grids or another stream.
  GpuCall with(GpuResources& other, const Group& grids, Route itsRoute, Stream itsStream) const {
    return {other, grids, memory, retain, signature, itsRoute, itsStream, capturing, false};
  }

  GpuResources& resources;
  const Group& group;
  const MemoryAccess& memory;
  /// Keeps an object alive for as long as the graph that is being captured.
  const std::function<void(std::shared_ptr<void>)>& retain;
  Signature signature;
  Route route;
  Stream stream;
  bool capturing;
  bool inBackground;
};

}  // namespace car
