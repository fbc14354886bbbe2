#include "communicator/gpu_setup.h"

#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "communicator/tuning.h"
#include "exchange/control_kernels.h"
#include "exchange/probe_kernels.h"
#include "format/text.h"
#include "link/cuda_kernels.h"
#include "link/gpu_identity.h"
#include "link/message.h"

namespace car {
namespace {

// Every GPU that has clusters can run one of this many blocks.
constexpr uint8_t kLargestCluster = 8;

// The GPU is idle when the scratch is freed, unless another thread has queued work since.
constexpr Seconds kPatienceForFreeing{2};

// Under MPS, CUDA reports only the part of the multiprocessors that a process may use.
int multiprocessorShare(int reported, int ranksOnGpu) {
  const char* limit = std::getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
  const double percent = limit != nullptr ? std::strtod(limit, nullptr) : 100;
  const double all = percent > 0 && percent < 100 ? reported * 100 / percent : reported;
  return std::min(reported, static_cast<int>(all / ranksOnGpu));
}

}  // namespace

GpuSetup::GpuSetup(Bootstrap& bootstrap, Agreement agreement, const Gpu& device, Nccl wanted) {
  gpu = device;
  topology = std::move(agreement.topology);
  neighbours = std::move(agreement.neighbours);
  const Seconds timeout = bootstrap.patience().timeout;
  group.rank = bootstrap.rank();
  group.worldSize = bootstrap.worldSize();
  group.timeoutTicks = Watchdog::ticksIn(timeout);
  group.timeoutMs = static_cast<uint64_t>(timeout.count() * 1000);

  std::vector<Mapping> pages = makeStatusPages(bootstrap);
  bootstrap.together([&] {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_ = {stream, cudaStreamDestroy};
    gpuName_ = identityOf(gpu.index).name;
    group.dependentLaunch = preloadKernels(kForAllGroups);
    mailbox = Mailbox(gpu, group.worldSize * sizeof(GroupCount));
    pinned_ = pinForGpu(gpu, pages[group.rank], sizeof(Status));
    group.status = reinterpret_cast<Status*>(pinned_.get());
    makeLocalMemory(agreement.checkCalls);
  });
  if (group.worldSize > 1) {
    surveyGpus(bootstrap);
    connectHeaps(bootstrap, agreement.transport, agreement.whyNoPeerAccess);
  }
  adoptTuning(bootstrap, hardware(), agreement.tunings, topology);
  if (group.worldSize > 1) {
    connectNccl(bootstrap, wanted, agreement.ncclWindow);
  }
  if (heap_.bytes > 0) {
    calls = nullptr;
  }
  watchdog = std::make_unique<Watchdog>(group.rank, std::move(pages), heap_.bytes > 0, timeout,
                                        neighbours ? &neighbours->roster : nullptr, nccl.get());
  if (kIsMirror && group.worldSize == 1) {
    mirrorNode();
  }
}

void GpuSetup::connectHosts(Bootstrap& bootstrap, const Hosts& place) {
  const auto ranks = static_cast<int>(place.neighbours.size());
  std::shared_ptr<GpuSetup> made;
  Bootstrap host = bootstrap.subgroup(concat("host", place.host), place.place, ranks);
  try {
    bootstrap.together([&] {
      try {
        made = std::make_shared<GpuSetup>(host,
                                          agree(host, {.device = {DeviceType::kCuda, gpu.index},
                                                       .maxBlocks = topology.maxBlocks}),
                                          gpu, Nccl::kNone);
      } catch (const std::exception& error) {
        host.abandon(error.what());
        throw;
      }
    });
  } catch (const Unavailable&) {
    return;
  }
  withinHost = made;
  // Ranks that count as being on other hosts, as under MYLIB_HOST_ID, may share the GPU too.
  withinHost->group.maxBlocks = group.maxBlocks;
  withinHost->group.largestCluster = group.largestCluster;
  watchdog->passFailureTo(*withinHost->watchdog);
  workspaceBytes += made->workspaceBytes;
  hosts = place;
  topology.ranksOnHost = ranks;
}

void GpuSetup::stop(const std::string& reason) const {
  watchdog->stop(reason);
  if (withinHost) {
    withinHost->watchdog->stop(reason);
  }
}

void GpuSetup::close() const {
  stop("its communicator was closed");
  for (const GpuResources* resources = this; resources != nullptr;
       resources = resources->withinHost.get()) {
    if (resources->neighbours) {
      resources->neighbours->roster.leave();
    }
    const GpuScope scope(gpu);
    runNow([&](Stream stream) { markClosed(resources->group, stream); });
  }
}

void GpuSetup::keepStateForever() {
  static std::mutex mutex;
  static auto* const kept = new std::vector<Mapping>;
  if (state_) {
    const std::scoped_lock lock(mutex);
    kept->push_back(std::move(state_));
  }
}

void GpuSetup::synchronize() const {
  checkCuda(cudaStreamSynchronize(stream_.get()), "preparing GPU memory");
}

void GpuSetup::fill(void* data, int byte, size_t bytes) const {
  checkCuda(cudaMemsetAsync(data, byte, bytes, stream_.get()), "clearing GPU memory");
  synchronize();
}

void GpuSetup::runNow(const std::function<void(Stream)>& queue) const {
  const BesideCapture besideCapture;
  queue(stream_.get());
  synchronize();
}

void GpuSetup::copyNow(void* to, const void* from, size_t bytes) const {
  runNow([&](Stream stream) {
    checkCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying GPU memory");
  });
}

void GpuSetup::watchPeersInMesh() {
  neighbours->mesh.watch(
      [this](int peer) { return neighbours->roster.isGone(peer) || watchdog->hasStopped(peer); });
  neighbours->mesh.onWait([this] { watchdog->throwIfFailed(); });
}

std::vector<Mapping> GpuSetup::makeStatusPages(Bootstrap& bootstrap) const {
  HostMemory memory;
  if (neighbours) {
    return makeHeap(neighbours->mesh, memory, sizeof(Status)).parts;
  }
  std::vector<Mapping> pages(group.worldSize);
  bootstrap.together([&] { pages[group.rank] = memory.allocate(sizeof(Status)).mapping; });
  return pages;
}

void GpuSetup::makeLocalMemory(bool checkCalls) {
  const size_t channelCount = 2 * static_cast<size_t>(group.worldSize);
  const size_t countBytes = (group.worldSize * (sizeof(IndexChecksum) + sizeof(CallRecord))) +
                            (channelCount * sizeof(ChannelCounts));
  workspaceBytes = sizeof(State) + kBufferBytes + countBytes;
  takeScratch();
  state_ = allocateOnGpu(gpu, sizeof(State));
  fill(state_.get(), 0, sizeof(State));
  group.state = reinterpret_cast<State*>(state_.get());
  if constexpr (kHasHooks) {
    State start{};
    std::ranges::fill(start.steps, hooks.steps);
    start.hooks = hooks;
    copyNow(group.state, &start, sizeof(State));
  }
  counts_ = allocateOnGpu(gpu, countBytes);
  fill(counts_.get(), 0, countBytes);
  checksums = reinterpret_cast<IndexChecksum*>(counts_.get());
  channels = reinterpret_cast<ChannelCounts*>(checksums + group.worldSize);
  calls = checkCalls ? reinterpret_cast<CallRecord*>(channels + channelCount) : nullptr;
}

void GpuSetup::dropScratch() {
  // Operators keep pointers to the scratch.
  states.clear();
  scratch = {};
  inbox = {};
  group.toSelf = nullptr;
  freeAndWait(std::move(buffers_), kPatienceForFreeing);
}

void GpuSetup::takeScratch() {
  if (!buffers_) {
    buffers_ = allocateOnGpu(gpu, kBufferBytes);
    scratch = Scratch::in(buffers_.get(), kChunkBytes);
    inbox = {buffers_.get() + (Scratch::kBuffers * kChunkBytes), kChunkBytes};
    group.toSelf = inbox.data;
  }
}

// Ranks that share a GPU wait for each other forever unless all their blocks fit on it at once.
// One block for each multiprocessor also leaves room for the next kernel to start.
void GpuSetup::surveyGpus(Bootstrap& bootstrap) {
  const GpuIdentity own = identityOf(gpu.index);
  const std::vector<std::string> ids = bootstrap.allGather(own.uuid);
  const auto ranksOn = [&](const std::string& id) {
    return static_cast<int>(std::ranges::count(ids, id));
  };
  const int mostOnOne = ranksOn(std::ranges::max(ids, {}, ranksOn));
  sharesGpus_ = mostOnOne > 1;
  isCrowded = mostOnOne > 2;
  int blocks = multiprocessorShare(attributeOf(gpu.index, cudaDevAttrMultiProcessorCount),
                                   ranksOn(own.uuid));
  const bool overPcie = neighbours && reachesAnyOverPcie(gpu.index, ids);
  topology.generation = attributeOf(gpu.index, cudaDevAttrComputeCapabilityMajor);
  MessageWriter ours;
  ours.put(blocks).put(overPcie).put(group.dependentLaunch).put(topology.generation);
  for (const auto& card : bootstrap.allGather(ours.bytes())) {
    MessageReader theirs(card);
    blocks = std::min(blocks, theirs.get<int>());
    topology.peersOverPcie |= theirs.get<bool>();
    group.dependentLaunch &= theirs.get<bool>();
    topology.generation = std::min(topology.generation, theirs.get<int>());
  }
  // A cluster needs free multiprocessors side by side, and the waiting ranks of a crowded GPU may
  // leave only scattered pairs.
  const uint8_t cluster = isCrowded ? 2 : kLargestCluster;
  group.largestCluster = group.dependentLaunch ? cluster : 1;
  group.maxBlocks =
      std::min(std::clamp(blocks, 2, kMaxBlocks), topology.maxBlocks.value_or(kMaxBlocks));
}

std::string GpuSetup::hardware() const {
  const char* peers = topology.peersOverPcie ? "peer memory over PCIe" : "peer memory";
  const char* heaps = topology.heapsOnHost ? "host memory" : peers;
  return concat(gpuName_, ", ", topology.hasHeaps() ? heaps : "NCCL",
                sharesGpus_ ? ", ranks sharing a GPU" : "");
}

void GpuSetup::connectHeaps(Bootstrap& bootstrap, Transport transport,
                            const std::string& whyNoPeerAccess) {
  std::string& whyNot = topology.whyNoPeerMemory;
  if (transport == Transport::kNccl) {
    whyNot = "transport 'nccl' was asked for";
  } else if (whyNot.empty() && group.worldSize > kMaxPeers) {
    whyNot = concat("the custom kernels serve up to ", kMaxPeers, " ranks");
  }
  if (whyNot.empty()) {
    PeerMemory onGpus(gpu);
    PinnedMemory onHost(gpu);
    whyNot = whyNoPeerAccess;
    if (whyNot.empty()) {
      const HeapFault fault = tryHeaps(bootstrap, onGpus);
      whyNot = fault.reason;
      losesPeerWrites_ = fault.wasMapped;
    }
    // With that transport, peer memory was tested only because NCCL would use it.
    if (transport == Transport::kHost) {
      dropHeaps();
      whyNot = "transport 'host' was asked for";
    }
    if (!whyNot.empty() && transport != Transport::kP2p) {
      const std::string problem = tryHeaps(bootstrap, onHost).reason;
      topology.heapsOnHost = group.heapsOnHost = problem.empty();
      if (!problem.empty()) {
        whyNot = transport == Transport::kHost ? problem
                                               : whyNot + ", and host memory failed: " + problem;
      }
    }
  }
  if (!topology.hasHeaps() && (transport == Transport::kP2p || transport == Transport::kHost)) {
    throw Unavailable(concat("transport '", name(transport), "' is not available: ", whyNot,
                             "; use transport='auto'"));
  }
  if (topology.hasHeaps()) {
    workspaceBytes += HeapMap::bytes(group.worldSize);
    seenAt = heap_.seenAt;
  }
}

void GpuSetup::dropHeaps() {
  heap_ = {};
  group.setHeaps([](int /*rank*/) { return nullptr; });
}

void GpuSetup::prepareHeap(std::byte* heap) const {
  preloadKernels(kForGroupsWithHeaps);
  preloadKernels(static_cast<int>(std::bit_ceil<unsigned>(group.worldSize)));
  fill(heap, 0, HeapMap::kStaging);
  fill(heap + HeapMap::kChecksums, 0xff, HeapMap::bytes(group.worldSize) - HeapMap::kChecksums);
}

// The watchdog goes on watching a group of one.
void GpuSetup::mirrorNode() {
  topology.worldSize = group.worldSize = kMaxPeers;
  topology.whyNoPeerMemory.clear();
  topology.whyNoNccl = "this is a mirror build";
  topology.generation = attributeOf(gpu.index, cudaDevAttrComputeCapabilityMajor);
  group.maxBlocks = kMaxBlocks;
  group.largestCluster = group.dependentLaunch ? kLargestCluster : 1;
  const Mapping& heap = heap_.parts.emplace_back(allocateOnGpu(gpu, HeapMap::bytes(kMaxPeers)));
  prepareHeap(heap.get());
  group.setHeaps([&](int /*rank*/) { return heap.get(); });
  seenAt.assign(kMaxPeers, reinterpret_cast<uintptr_t>(heap.get()));
}

GpuSetup::HeapFault GpuSetup::tryHeaps(Bootstrap& bootstrap, ShareableMemory& memory) {
  const size_t bytes = HeapMap::bytes(group.worldSize);
  try {
    heap_ = makeHeap(neighbours->mesh, memory, bytes,
                     [&](const Mapping& own) { prepareHeap(own.get()); });
    group.setHeaps([&](int rank) { return heap_.parts[rank].get(); });
    probeHeaps(bootstrap);
  } catch (const Unavailable& error) {
    const bool wasMapped = heap_.bytes > 0;
    dropHeaps();
    return {error.what(), wasMapped};
  }
  return {};
}

// Some systems advertise peer access, and then drop writes or answer reads with ones or with old
// data. So the test has two rounds, with different data in the same places.
void GpuSetup::probeHeaps(Bootstrap& bootstrap) {
  for (int round = 0; round < 2; ++round) {
    bootstrap.together([&] { runNow([&](Stream stream) { writeProbes(group, round, stream); }); });
    bootstrap.together([&] {
      auto* onGpu = reinterpret_cast<ProbeFaults*>(scratch.data);
      ProbeFaults faults{};
      fill(onGpu, 0, sizeof(faults));
      verifyProbes(group, round, onGpu, stream_.get());
      copyNow(&faults, onGpu, sizeof(faults));
      if (const uint32_t peers = faults.pushes != 0 ? faults.pushes : faults.pulls) {
        throw Error(concat(faults.pushes != 0 ? "a test write" : "a test read",
                           " from the GPU of rank ", std::countr_zero(peers),
                           " was lost; check the IOMMU and PCIe ACS settings"));
      }
    });
  }
}

void GpuSetup::connectNccl(Bootstrap& bootstrap, Nccl wanted, std::optional<bool> window) {
  if (window.value_or(topology.tuning.ncclWindow) && !topology.deterministic) {
    try {
      startNccl(bootstrap, wanted, true);
      return;
    } catch (const Unavailable& error) {
      if (window) {
        throw Unavailable(concat("nccl_window is not available: ", error.what()));
      }
      topology.whyNoNcclWindow = error.what();
    }
  }
  try {
    startNccl(bootstrap, wanted, false);
  } catch (const Unavailable& error) {
    topology.whyNoNccl = error.what();
    if (!topology.hasHeaps()) {
      throw Unavailable(concat("the GPUs have no way to exchange data. Peer memory: ",
                               topology.whyNoPeerMemory, ". NCCL: ", topology.whyNoNccl));
    }
  }
}

void GpuSetup::startNccl(Bootstrap& bootstrap, Nccl wanted, bool withWindow) {
  if (wanted == Nccl::kNone) {
    throw Unavailable("it is not wanted");
  }
  // NCCL trusts the driver's word on peer access, and would hang in its first call.
  if (losesPeerWrites_) {
    throw Unavailable("it would use the peer access that loses writes; set NCCL_P2P_DISABLE=1");
  }
  auto link = std::make_unique<NcclLink>(
      bootstrap,
      NcclLink::Setup{
          .findApi = [wanted] { return nccl::findApi(wanted == Nccl::kLoad); },
          .onGpu = std::bind_front(runOnGpu, gpu),
          .isIdle = [](Stream stream) { return cudaStreamQuery(stream) != cudaErrorNotReady; },
          .adopt = std::bind_front(adoptOnGpu, gpu),
          .maxBlocks = topology.maxBlocks,
          .withWindow = withWindow});
  // Connecting takes time and memory, so it is done early only where it may fail.
  const auto doubts = bootstrap.allGather(NcclLink::mayLackSharedMemory() ? "yes" : "");
  if (topology.hasHeaps() && std::ranges::count(doubts, "yes") > 0) {
    // Over NVLink, sends need no shared memory, and connecting them would take gigabytes.
    link->tryOut(bootstrap, {scratch.data, kChunkBytes, stream_.get(), !topology.hasNvlinkHeaps()});
  }
  nccl = std::move(link);
  topology.hasNcclWindow = withWindow;
  workspaceBytes += withWindow ? NcclLink::kWindowBytes : 0;
}

}  // namespace car
