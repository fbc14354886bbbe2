// All that set-up gives a GPU rank: its memory, its links to the peers, and its watchdog.
#pragma once

#include "communicator/engine.h"
#include "exchange/exchange.h"
#include "exchange/mailbox.h"
#include "exchange/message_kernels.h"
#include "exchange/workspace.h"
#include "link/cuda_memory.h"
#include "link/watchdog.h"

namespace car {

class GpuSite {
 public:
  enum class Nccl : uint8_t { kNone, kIfLoaded, kLoad };

  /// Collective, with `device` current. Takes heaps and NCCL where all ranks can have them.
  GpuSite(Bootstrap& bootstrap, Agreement agreement, const Gpu& device, Nccl wanted);

  /// Collective. Gives the group the hierarchical route, if all its hosts can have heaps.
  void connectHosts(Bootstrap& bootstrap, const Hosts& place);

  /// Fails the communicator from the host, and ends its kernels' waits.
  void stop(const std::string& reason) const;

  /// Also shows the peers that this rank has left, and fails later replays.
  void close() const;

  /// Runs the kernels that `queue` launches, whatever else is queued or being captured.
  void runNow(const std::function<void(Stream)>& queue) const;

  /// The GPU's name, and its link to the peers.
  std::string hardware() const;

  /// Where `rank` sees this rank's heap.
  uintptr_t seenAt(int rank) const { return heap_.seenAt[rank]; }

  /// `kind` is kSend or kRecv.
  ChannelCounts* countsOf(Operator kind, int peer) const {
    return channels_ + (2 * static_cast<size_t>(peer)) + (kind == Operator::kSend ? 0 : 1);
  }

  Gpu gpu;
  Topology topology;
  Group group{};
  Scratch scratch{};
  /// For the exchanges.
  Piece inbox;
  Announcement* calls = nullptr;
  Witness* witnesses = nullptr;
  Mailbox mailbox;
  size_t workspaceBytes = 0;
  /// Whether any GPU has more than two of the ranks.
  bool isCrowded = false;

  std::unique_ptr<Neighbours> neighbours;
  std::unique_ptr<NcclLink> nccl;
  /// With the hierarchical route: this host's ranks, as a group of their own without NCCL.
  std::unique_ptr<GpuSite> withinHost;
  Hosts hosts;
  /// After the three that it uses, so that it goes before them.
  std::unique_ptr<Watchdog> watchdog;

 private:
  std::vector<Mapping> makeStatusPages(Bootstrap& bootstrap) const;
  void makeLocalMemory(bool checkCalls);
  /// Sizes the grids, and finds the kind of link.
  void surveyGpus(Bootstrap& bootstrap);
  void connectHeaps(Bootstrap& bootstrap, Transport transport);
  /// Returns why they cannot be had in `memory`, or nothing.
  std::string tryHeaps(Bootstrap& bootstrap, ShareableMemory& memory);
  void probeHeaps(Bootstrap& bootstrap);
  void connectNccl(Bootstrap& bootstrap, Nccl wanted);
  void fill(void* data, int byte, size_t bytes) const;
  void synchronize() const;

  std::string gpuName_;
  bool sharesGpus_ = false;
  std::shared_ptr<CUstream_st> stream_;
  Mapping local_;
  ChannelCounts* channels_ = nullptr;
  Mapping pinned_;
  Heap heap_;
};

}  // namespace car
