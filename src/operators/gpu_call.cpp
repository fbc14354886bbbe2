#include "operators/gpu_call.h"

#include "compute/cuda_compute.h"
#include "exchange/peer_exchange.h"

namespace car {

void GpuCall::inSteps(const Task& poison, const std::function<void(const Steps&)>& body) const {
  const auto over = [&](Exchange& exchange) {
    CudaCompute compute(stream);
    CudaRows rows(memory, stream);
    body({group.rank, resources.topology, exchange, compute, rows, memory, resources.scratch});
  };
  if (route == Route::kNccl) {
    overNccl(poison, over);
    return;
  }
  if (group.worldSize == 1) {
    Loopback exchange(kChunkBytes);
    over(exchange);
  } else {
    awaitPeersInBackground();
    PeerExchange exchange(group, signature, inHeap(HeapMap::kStaging, true), resources.inbox,
                          stream);
    over(exchange);
  }
  poison();
}

void GpuCall::overNccl(const Task& poison, const std::function<void(NcclExchange&)>& body) const {
  NcclExchange exchange = ncclExchange({});
  std::exception_ptr badIndex;
  const auto run = [&] {
    exchange.enter(signature, resources.calls);
    try {
      body(exchange);
    } catch (const std::out_of_range&) {
      // All ranks throw for a bad index between the same two exchanges.
      badIndex = std::current_exception();
    }
    // Where the watchdog sees the peers, `leave` does the work of this confirmation.
    if (!resources.watchdog->seesPeers()) {
      exchange.confirm();
    }
  };
  guardNccl({}, run, [&] {
    exchange.leave();
    poison();
  });
  if (badIndex) {
    std::rethrow_exception(badIndex);
  }
}

void GpuCall::guardNccl(MessagePeers involved, const Task& body, const Task& end) const {
  try {
    body();
  } catch (const std::exception& error) {
    resources.watchdog->stopNcclFor(error.what(), involved);
    errorOf(end);
    if (dynamic_cast<const Interrupted*>(&error) == nullptr) {
      resources.watchdog->throwIfFailed();
    }
    throw;
  }
  end();
}

void GpuCall::awaitPeersInBackground() const {
  if (inBackground) {
    awaitPeers(group, stream);
  }
}

// In a group of one, only a replay after close() can fail.
void GpuCall::poisonIfFailed(const Layout& output) const {
  if (group.worldSize > 1 || capturing) {
    CudaCompute(stream).poisonIf(&group.state->failed, output);
  }
}

PeerInput GpuCall::inHeap(size_t offset, bool staged) const {
  PeerInput input{.staged = staged, .seenAt = {}};
  std::ranges::transform(resources.seenAt, input.seenAt, [&](uintptr_t at) { return at + offset; });
  return input;
}

}  // namespace car
