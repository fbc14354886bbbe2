// Sets a GPU rank up, and owns the memory that its GpuResources point to.
#pragma once

#include "communicator/engine.h"
#include "exchange/mailbox.h"
#include "operators/gpu_resources.h"

namespace car {

class GpuSetup : public GpuResources {
 public:
  enum class Nccl : uint8_t { kNone, kIfLoaded, kLoad };

  /// The scratch and the inbox take this many bytes.
  static constexpr size_t kBufferBytes = (Scratch::kBuffers + 1) * kChunkBytes;

  /// Collective. `device` must be current. Sets up heaps and NCCL where all ranks can have them.
  GpuSetup(Bootstrap& bootstrap, Agreement agreement, const Gpu& device, Nccl wanted);

  /// Collective. Gives the group the hierarchical route, if all its hosts can have heaps.
  void connectHosts(Bootstrap& bootstrap, const Hosts& place);

  /// Fails the communicator from the host, and ends its kernels' waits.
  void stop(const std::string& reason) const;

  /// Calls `stop`, shows the peers that this rank has left, and fails later replays.
  void close() const;

  /// Never frees the State, so that a graph can be replayed at any time without holding it.
  void keepStateForever();

  /// Runs the kernels that `queue` launches, whatever else is queued or being captured.
  void runNow(const std::function<void(Stream)>& queue) const;

  /// Copies to, from or within the GPU, as `runNow` runs kernels.
  void copyNow(void* to, const void* from, size_t bytes) const;

  /// Makes waits in the mesh end when this rank fails, or when a peer stops.
  void watchPeersInMesh();

  /// These free the scratch and the inbox, and allocate them at a new address, unless that is
  /// already so. No graph may hold the workspace.
  void dropScratch();
  void takeScratch();

  /// The result has no bytes if the group has no heaps.
  const Heap& heap() const { return heap_; }

  /// Gives a new heap the content that kernels expect of it.
  void prepareHeap(std::byte* heap) const;

  Mailbox mailbox;
  size_t workspaceBytes = 0;

 private:
  struct HeapFault {
    /// This is empty if the heaps are there.
    std::string reason;
    /// Whether all ranks could map the heaps, and only the test of them has failed.
    bool wasMapped = false;
  };

  std::vector<Mapping> makeStatusPages(Bootstrap& bootstrap) const;
  void makeLocalMemory(bool checkCalls);
  /// Sizes the grids, and finds the kind of link.
  void surveyGpus(Bootstrap& bootstrap);
  void connectHeaps(Bootstrap& bootstrap, Transport transport, const std::string& whyNoPeerAccess);
  HeapFault tryHeaps(Bootstrap& bootstrap, ShareableMemory& memory);
  void dropHeaps();
  void mirrorNode();
  void probeHeaps(Bootstrap& bootstrap);
  std::string hardware() const;
  void connectNccl(Bootstrap& bootstrap, Nccl wanted, std::optional<bool> window);
  void startNccl(Bootstrap& bootstrap, Nccl wanted, bool withWindow);
  void fill(void* data, int byte, size_t bytes) const;
  void synchronize() const;

  std::string gpuName_;
  bool sharesGpus_ = false;
  bool losesPeerWrites_ = false;
  std::shared_ptr<CUstream_st> stream_;
  /// This is null once the State is kept forever.
  Mapping state_;
  /// This has the scratch and the inbox.
  Mapping buffers_;
  /// This has the checksums, channels and calls, which outlast a suspension.
  Mapping counts_;
  Mapping pinned_;
  Heap heap_;
};

}  // namespace car
