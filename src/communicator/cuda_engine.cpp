// Queues calls on a GPU: our own kernels over the heaps, or NCCL.

#include "collective/nccl_allreduce.h"
#include "collective/staged_allreduce.h"
#include "communicator/gpu_site.h"
#include "communicator/stream_order.h"
#include "compute/cuda_compute.h"
#include "exchange/control_kernels.h"
#include "exchange/peer_exchange.h"
#include "fused/fused.h"

namespace car {
namespace {

class CudaEngine final : public Engine, public std::enable_shared_from_this<CudaEngine> {
 public:
  CudaEngine(Bootstrap& bootstrap, Agreement agreement, const Gpu& gpu, bool loadNccl)
      : site_(bootstrap, std::move(agreement), gpu, loadNccl),
        staged_(bootstrap.rank(), bootstrap.worldSize(), site_.scratch),
        patience_(bootstrap.patience()) {}

  const Topology& topology() const override { return site_.topology; }
  size_t workspaceBytes() const override { return site_.workspaceBytes; }

  void allreduce(const Allreduce& call, Schedule schedule, Stream stream) override {
    const GpuScope scope(site_.gpu);
    const bool capturing = order_.enter(stream);
    if (capturing && order_.isNewCapture()) {
      order_.retain(shared_from_this());
    }
    if (schedule.route == Route::kNccl) {
      overNccl(call, schedule.method, stream);
    } else if (site_.group.worldSize == 1) {
      alone(call, capturing, stream);
    } else if (schedule.method == Method::kStagedOneShot ||
               schedule.method == Method::kStagedTwoShot) {
      staged(call, schedule.method, stream);
    } else {
      fused(call, schedule.method, capturing, stream);
    }
    if (capturing) {
      order_.leaveCapture(stream);
    }
  }

  Mapping allocate(size_t bytes) override {
    const GpuScope scope(site_.gpu);
    const BesideCapture besideCapture;
    if (site_.group.heaps[0] == nullptr || site_.group.heapsOnHost) {
      return allocateOnGpu(site_.gpu, bytes);
    }
    PeerMemory memory(site_.gpu);
    return site_.neighbours->userHeaps.allocate(site_.neighbours->mesh, memory, bytes, refusals_);
  }

  Steps stepsOnHost(const std::function<Signature()>& /*check*/) override {
    throw std::invalid_argument(
        "table lookups and the sparse allreduce need tensors on the CPU, and a communicator from "
        "mylib.init(device='cpu')");
  }

  // The count lives on the GPU, so that replays of older graphs carry it too.
  void setRefusals(uint64_t count, Stream stream) override {
    const GpuScope scope(site_.gpu);
    refusals_ = count;
    if (isCapturing(stream)) {
      site_.setNow(&site_.group.state->refusals, refusals_);
    } else {
      order_.enter(stream);
      setWord(&site_.group.state->refusals, refusals_, stream);
    }
  }

  // Needs no deadline of its own, since the calls that it waits for have theirs.
  void drain(Stream stream) override {
    const GpuScope scope(site_.gpu);
    for (Wait wait(patience_); !order_.isIdle(stream); wait.pause()) {
      wait.expired();
    }
  }

  void close() override {
    site_.watchdog->stop("its communicator was closed");
    if (site_.neighbours) {
      site_.neighbours->roster.leave();
    }
    const GpuScope scope(site_.gpu);
    site_.setNow(&site_.group.state->failed, 1);
  }

  void throwIfFailed() override { site_.watchdog->throwIfFailed(); }
  void stop(const std::string& reason) override { site_.watchdog->stop(reason); }

 private:
  void poisonIfFailed(const Allreduce& call, Stream stream) const {
    CudaCompute(stream).poisonIf(&site_.group.state->failed, call.output);
  }

  void alone(const Allreduce& call, bool capturing, Stream stream) {
    Loopback exchange(kChunkBytes);
    CudaCompute compute(stream);
    staged_.run(call, Method::kStagedOneShot, exchange, compute);
    // Only a replay after close() can fail.
    if (capturing) {
      poisonIfFailed(call, stream);
    }
  }

  void overNccl(const Allreduce& call, Method method, Stream stream) {
    NcclExchange exchange(*site_.nccl, *site_.watchdog, site_.group, site_.inbox, stream);
    CudaCompute compute(stream);
    const auto end = [&] {
      exchange.leave();
      poisonIfFailed(call, stream);
    };
    try {
      exchange.enter(signatureOf(call.spec), site_.calls);
      if (method == Method::kNcclAllreduce) {
        allreduceInNccl(call, exchange, site_.scratch, stream);
      } else {
        staged_.run(call, method, exchange, compute);
      }
    } catch (const std::exception& error) {
      site_.watchdog->stopNccl(error.what(), Seconds(0));
      errorOf(end);
      throw;
    }
    end();
  }

  void staged(const Allreduce& call, Method method, Stream stream) {
    PeerExchange exchange(site_.group, signatureOf(call.spec), staging(), site_.inbox, stream);
    CudaCompute compute(stream);
    staged_.run(call, method, exchange, compute);
    poisonIfFailed(call, stream);
  }

  void fused(const Allreduce& call, Method method, bool capturing, Stream stream) {
    CudaCompute compute(stream);
    const Signature signature = signatureOf(call.spec);
    const size_t width = elementBytes(call.spec.dtype);
    forEachChunk(call, kChunkBytes, compute, site_.scratch, [&](const Chunk& chunk) {
      const FusedTask task{signature, chunk.input, chunk.output,
                           static_cast<uint32_t>(chunk.count * width), chunk.reduction};
      if (method == Method::kPushOneShot) {
        pushOneShot(site_.group, task, stream);
      } else if (method == Method::kStreamedTwoShot) {
        streamedTwoShot(site_.group, task, call.spec.codec, stream);
      } else if (method == Method::kPullOneShot) {
        // In place, one-shot would overwrite what the peers are still reading.
        pullOneShot(site_.group, task, offer(task, task.input != task.output, capturing), stream);
      } else {
        pullTwoShot(site_.group, task, offer(task, true, capturing), stream);
      }
    });
    // A kernel that fails poisons its own chunk, but not the ones before.
    if (call.spec.count * width > kChunkBytes) {
      poisonIfFailed(call, stream);
    }
  }

  Offer staging() const {
    Offer made{.staged = true, .seenAt = {}};
    for (int rank = 0; rank < site_.group.worldSize; ++rank) {
      made.seenAt[rank] = site_.seenAt(rank) + HeapMap::kStaging;
    }
    return made;
  }

  Offer offer(const FusedTask& task, bool mayLend, bool capturing) const {
    UserHeaps::Reachable lent;
    if (mayLend && task.bytes % kVectorBytes == 0) {
      lent = site_.neighbours->userHeaps.find(task.input, task.bytes);
    }
    if (!lent) {
      return staging();
    }
    if (capturing) {
      order_.retain(lent.owner);
    }
    Offer made{.staged = false, .seenAt = {}};
    for (int rank = 0; rank < site_.group.worldSize; ++rank) {
      made.seenAt[rank] = lent.addressFor(rank);
    }
    return made;
  }

  GpuSite site_;
  StreamOrder order_;
  StagedAllreduce staged_;
  Patience patience_;
  uint64_t refusals_ = 0;
};

}  // namespace

std::shared_ptr<Engine> makeCudaEngine(Bootstrap& bootstrap, Agreement agreement,
                                       const Options& options) {
  Gpu gpu;
  bootstrap.together([&] { gpu = Gpu::open(options.device.index); });
  const GpuScope scope(gpu);
  const BesideCapture besideCapture;
  return {new CudaEngine(bootstrap, std::move(agreement), gpu, options.loadNccl),
          [gpu](CudaEngine* engine) {
            // At exit the driver may be gone, and the engine's resources with it.
            errorOf([&] {
              const GpuScope current(gpu);
              const BesideCapture beside;
              delete engine;
            });
          }};
}

void computeOnGpu(int index, Stream stream, const std::function<void(Compute&)>& body) {
  const GpuScope scope(Gpu::open(index));
  CudaCompute compute(stream);
  body(compute);
}

}  // namespace car
