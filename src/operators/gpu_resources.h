// All that set-up gives a GPU rank: its memory, its links to the peers, and its watchdog.
#pragma once

#include <map>
#include <typeindex>

#include "compute/memory_access.h"
#include "exchange/exchange.h"
#include "exchange/message_kernels.h"
#include "link/cuda_api.h"
#include "link/neighbours.h"
#include "link/watchdog.h"
#include "plan/hosts.h"
#include "plan/topology.h"

namespace car {

struct GpuResources {
  /// `kind` is kSend or kRecv.
  ChannelCounts* countsOf(Operator kind, int peer) const {
    return channels + (2 * static_cast<size_t>(peer)) + (kind == Operator::kSend ? 0 : 1);
  }

  /// Returns what an operator keeps between its calls. The first call makes it, as `T(*this)`.
  template <class T>
  T& stateOf() {
    std::shared_ptr<void>& state = states[typeid(T)];
    if (!state) {
      const BesideCapture besideCapture;
      state = std::make_shared<T>(*this);
    }
    return *static_cast<T*>(state.get());
  }

  Gpu gpu;
  Topology topology;
  Group group{};
  /// Each rank sees this rank's heap at its address here.
  std::vector<uintptr_t> seenAt;
  Scratch scratch{};
  /// The exchanges put the pieces here that have no place of their own.
  Piece inbox;
  CallRecord* calls = nullptr;
  /// There is an index checksum for each rank. Between calls, this rank's digest is 0.
  IndexChecksum* checksums = nullptr;
  ChannelCounts* channels = nullptr;
  /// Whether any GPU has more than two of the ranks.
  bool isCrowded = false;

  std::unique_ptr<Neighbours> neighbours;
  std::unique_ptr<NcclLink> nccl;
  /// On the hierarchical route, this host's ranks are a group of their own, without NCCL.
  std::shared_ptr<GpuResources> withinHost;
  Hosts hosts;
  /// The watchdog uses the three members above, so it comes after them and is destroyed first.
  std::unique_ptr<Watchdog> watchdog;
  std::map<std::type_index, std::shared_ptr<void>> states;
};

}  // namespace car
