#include "communicator/gpu_call.h"

#include "collective/nccl_allreduce.h"
#include "communicator/gpu_hierarchy.h"
#include "compute/cuda_compute.h"
#include "exchange/peer_exchange.h"

namespace car {
namespace {

constexpr size_t kMostPoisonedByBlock = 1024 * kMiB;

// That `offset` in this rank's heap holds the data.
Offer inHeap(const GpuSite& site, size_t offset, bool staged) {
  Offer made{.staged = staged, .seenAt = {}};
  for (int rank = 0; rank < site.group.worldSize; ++rank) {
    made.seenAt[rank] = site.seenAt(rank) + offset;
  }
  return made;
}

Offer staging(const GpuSite& site) {
  return inHeap(site, HeapMap::kStaging, true);
}

void staged(const GpuCall& on, Route route, const GpuCall::Task& poison,
            const std::function<void(Exchange&)>& body) {
  if (route == Route::kNccl) {
    on.overNccl(poison, body);
    return;
  }
  if (on.group.worldSize == 1) {
    Loopback exchange(kChunkBytes);
    body(exchange);
  } else {
    PeerExchange exchange(on.group, on.signature, staging(on.site), on.site.inbox, on.stream);
    body(exchange);
  }
  poison();
}

void fused(const GpuCall& on, const Allreduce& call, Method method) {
  CudaCompute compute(on.stream);
  const size_t bytes = bytesOf(call.spec);
  // A kernel of its own for the poison would keep the next call's from starting early.
  const bool lastPoisonsAll = bytes <= kMostPoisonedByBlock && call.output.isFlat(kVectorBytes);
  forEachChunk(call, kChunkBytes, compute, on.site.scratch, [&](const Chunk& chunk) {
    FusedTask task = on.taskOf(chunk);
    if (lastPoisonsAll) {
      task.poisoned = call.output.data;
      task.poisonedBytes = task.output + task.bytes == call.output.data + bytes ? bytes : 0;
    }
    if (method == Method::kPushOneShot) {
      pushOneShot(on.group, task, on.stream);
    } else if (method == Method::kPushTwoShot) {
      pushTwoShot(on.group, task, on.stream);
    } else if (method == Method::kStreamedTwoShot) {
      streamedTwoShot(on.group, task, call.spec.codec, on.stream);
    } else if (method == Method::kPullOneShot) {
      // In place, one-shot would overwrite what the peers are still reading.
      pullOneShot(on.group, task, on.offer(task, task.input != task.output), on.stream);
    } else {
      pullTwoShot(on.group, task, on.offer(task, true), on.stream);
    }
  });
  if (!lastPoisonsAll && bytes > kChunkBytes) {
    on.poisonIfFailed(call.output);
  }
}

}  // namespace

void GpuCall::allreduce(const Allreduce& call, Schedule schedule) const {
  const auto poison = [&] { poisonIfFailed(call.output); };
  if (schedule.method == Method::kNcclAllreduce) {
    overNccl(poison, [&](NcclExchange& exchange) {
      allreduceInNccl(call, exchange, site.scratch, memory, stream);
    });
  } else if (schedule.method == Method::kHierarchical) {
    overNccl(poison, [&](NcclExchange& exchange) { allreduceByHosts(*this, call, exchange); });
  } else if (schedule.method == Method::kStagedOneShot ||
             schedule.method == Method::kStagedTwoShot) {
    staged(*this, schedule.route, poison, [&](Exchange& exchange) {
      CudaCompute compute(stream);
      stagedAllreduce.run(call, schedule.method, exchange, compute);
    });
  } else {
    fused(*this, call, schedule.method);
  }
}

void GpuCall::inSteps(Route route, const Task& poison,
                      const std::function<void(Steps&)>& body) const {
  staged(*this, route, poison, [&](Exchange& exchange) {
    CudaCompute compute(stream);
    Steps steps(group.rank, site.topology, exchange, compute, memory, site.scratch);
    body(steps);
  });
}

void GpuCall::overNccl(const Task& poison, const std::function<void(NcclExchange&)>& body) const {
  NcclExchange exchange = ncclExchange({});
  std::exception_ptr badIndex;
  const auto run = [&] {
    exchange.enter(signature, site.calls);
    try {
      body(exchange);
    } catch (const std::out_of_range&) {
      // All ranks throw it between the same two exchanges.
      badIndex = std::current_exception();
    }
    // Elsewhere `leave` does as much.
    if (!site.watchdog->seesPeers()) {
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

void GpuCall::guardNccl(Involved involved, const Task& body, const Task& end) const {
  try {
    body();
  } catch (const std::exception& error) {
    site.watchdog->stopNcclFor(error.what(), involved);
    errorOf(end);
    if (dynamic_cast<const Interrupted*>(&error) == nullptr) {
      site.watchdog->throwIfFailed();
    }
    throw;
  }
  end();
}

// In a group of one, only a replay after close() can fail.
void GpuCall::poisonIfFailed(const Layout& output) const {
  if (group.worldSize > 1 || capturing) {
    CudaCompute(stream).poisonIf(&group.state->failed, output);
  }
}

FusedTask GpuCall::taskOf(const Chunk& chunk) const {
  const auto bytes = static_cast<uint32_t>(chunk.count * elementBytes(chunk.reduction.dtype));
  return {signature, chunk.input, chunk.output, bytes, chunk.reduction, chunk.output, bytes};
}

Offer GpuCall::offer(const FusedTask& task, bool mayLend) const {
  const size_t offset = reinterpret_cast<uintptr_t>(task.input) - site.seenAt(group.rank);
  if (offset >= HeapMap::kProducts && offset < HeapMap::kProducts + kChunkBytes) {
    return inHeap(site, offset, false);
  }
  UserHeaps::Reachable lent;
  if (mayLend && task.bytes % kVectorBytes == 0) {
    lent = site.neighbours->userHeaps.find(task.input, task.bytes);
  }
  if (!lent) {
    return staging(site);
  }
  if (capturing) {
    order.retain(lent.owner);
  }
  Offer made{.staged = false, .seenAt = {}};
  for (int rank = 0; rank < group.worldSize; ++rank) {
    made.seenAt[rank] = lent.addressFor(rank);
  }
  return made;
}

}  // namespace car
