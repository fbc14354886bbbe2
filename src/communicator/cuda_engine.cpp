// Queues calls on a GPU, in order.

#include "communicator/gpu_linear.h"
#include "communicator/gpu_messages.h"
#include "communicator/gpu_moves.h"
#include "communicator/gpu_norm.h"
#include "compute/cuda_compute.h"
#include "compute/cuda_rows.h"
#include "exchange/control_kernels.h"
#include "fused/lookups.h"

namespace car {
namespace {

class CudaEngine final : public Engine, public std::enable_shared_from_this<CudaEngine> {
 public:
  CudaEngine(Bootstrap& bootstrap, Agreement agreement, const std::optional<Hosts>& hosts,
             const Gpu& gpu, const Options& options)
      : site_(bootstrap, std::move(agreement), gpu,
              options.loadNccl ? GpuSite::Nccl::kLoad : GpuSite::Nccl::kIfLoaded),
        staged_(bootstrap.rank(), bootstrap.worldSize(), site_.scratch),
        patience_(bootstrap.patience()),
        borrow_(options.borrow ? options.borrow : borrowOnStream) {
    if (hosts && !options.deterministic && options.transport == Transport::kAuto) {
      site_.connectHosts(bootstrap, *hosts);
    }
    if (site_.neighbours) {
      site_.neighbours->mesh.watch([this](int peer) {
        return site_.neighbours->roster.isGone(peer) || site_.watchdog->hasStopped(peer);
      });
      site_.neighbours->mesh.onWait([this] { site_.watchdog->throwIfFailed(); });
    }
  }

  Topology& topology() override { return site_.topology; }
  std::string hardware() const override { return site_.hardware(); }
  size_t workspaceBytes() const override { return site_.workspaceBytes; }

  void allreduce(const Allreduce& call, Schedule schedule, Stream stream) override {
    inOrder(signatureOf(call.spec), stream,
            [&](const GpuCall& on) { on.allreduce(call, schedule); });
  }

  void normalize(const NormedAllreduce& call, Schedule schedule, Stream stream) override {
    inOrder(signatureOf(call.spec), stream,
            [&](const GpuCall& on) { queueNorm(on, call, schedule); });
  }

  void linear(const Linear& call, const TilePlan& plan, Stream stream) override {
    inOrder(signatureOf(call.spec), stream,
            [&](const GpuCall& on) { linear_.queue(on, call, plan); });
  }

  void rearrange(const Rearrangement& call, MoveSchedule schedule, Stream stream) override {
    inOrder(call.signature, stream, [&](const GpuCall& on) { queueMoves(on, call, schedule); });
  }

  Route transfer(const Messages& messages, Stream stream) override {
    Route route{};
    inOrder({}, stream, [&](const GpuCall& on) { route = queueMessages(on, messages); });
    return route;
  }

  void lookUp(const Checked<Embedding>& checked, Route route, Stream stream) override {
    lookUpWith<GpuEmbedding>(checked, route, stream);
  }

  void lookUp(const Checked<EmbeddingBags>& checked, Route route, Stream stream) override {
    lookUpWith<GpuBags>(checked, route, stream);
  }

  void sparseAllreduce(const Checked<SparseAllreduce>& checked, const SparseAllocator& allocate,
                       Route route, Stream stream) override {
    if (const GpuScope scope(site_.gpu); isCapturing(stream)) {
      throw std::invalid_argument(
          "the sparse allreduce cannot be captured in a CUDA graph, since the size of its result "
          "depends on the indices; call it outside the graph");
    }
    std::vector<Layout> outputs;
    const SparseAllocator remember = [&](int64_t rows) {
      const SparseOutput made = allocate(rows);
      outputs = {flatLayout(made.indices, DType::kInt64, rows),
                 flatLayout(made.values, checked.call.values.dtype, rows * checked.call.width)};
      return made;
    };
    inOrder(signatureOf(checked.spec), stream, [&](const GpuCall& on) {
      const auto poison = [&] {
        for (const Layout& output : outputs) {
          on.poisonIfFailed(output);
        }
      };
      on.inSteps(route, poison, [&](Steps& steps) {
        CudaRows rows(on.memory, stream);
        allreduceRows(checked.call, remember, steps, rows);
      });
    });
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

  void setRefusals(uint64_t count, Stream stream) override {
    refusals_ = count;
    setCounts(stream, [&](Stream on) { setWord(&site_.group.state->refusals, count, on); });
  }

  void setRefusals(const RefusedMessages& refused, Stream stream) override {
    setCounts(stream, [&](Stream on) {
      for (int peer = 0; peer < site_.group.worldSize; ++peer) {
        for (const Operator kind : {Operator::kSend, Operator::kRecv}) {
          setWord(&site_.countsOf(kind, peer)->refusals, refused.of(kind, peer).word, on);
        }
      }
    });
  }

  // Needs no deadline of its own, since the calls that it waits for have theirs.
  void drain(Stream stream) override {
    const GpuScope scope(site_.gpu);
    for (Wait wait(patience_); !order_.isIdle(stream); wait.pause()) {
      wait.expired();
    }
  }

  void close() override { site_.close(); }

  void throwIfFailed() override { site_.watchdog->throwIfFailed(); }
  void throwIfComplained() override { site_.watchdog->throwIfComplained(); }
  void stop(const std::string& reason) override { site_.stop(reason); }

 private:
  // Counts of refusals live on the GPU, so that replays of older graphs carry them too.
  void setCounts(Stream stream, const std::function<void(Stream)>& set) {
    const GpuScope scope(site_.gpu);
    if (isCapturing(stream)) {
      site_.runNow(set);
    } else {
      order_.enter(stream);
      set(stream);
    }
  }

  // Lets `body(GpuCall)` queue one call.
  template <class Body>
  void inOrder(const Signature& signature, Stream stream, const Body& body) {
    const GpuScope scope(site_.gpu);
    const bool capturing = order_.enter(stream);
    if (capturing && order_.isNewCapture()) {
      order_.retain(shared_from_this());
    }
    const auto leave = [&] {
      if (capturing) {
        order_.leaveCapture(stream);
      }
    };
    try {
      body(GpuCall{site_, order_, staged_, memoryOn(stream), signature, site_.group, stream,
                   capturing});
    } catch (const std::invalid_argument&) {
      // The capture goes on, and its next call may wait for this one.
      leave();
      throw;
    }
    leave();
  }

  MemoryAccess memoryOn(Stream stream) {
    return {[this, stream](size_t bytes) {
              return std::static_pointer_cast<std::byte>(borrow_(bytes, stream));
            },
            [this, stream](void* to, const std::byte* from, size_t bytes) {
              site_.mailbox.post(from, bytes, stream);
              if (!site_.mailbox.arrivesSoon()) {
                drain(stream);
                // The rest of this call must still be ordered before the next.
                order_.enter(stream);
              }
              throwIfFailed();
              site_.mailbox.collect(to, bytes);
            }};
  }

  template <class Lookup, class Call>
  void lookUpWith(const Checked<Call>& checked, Route route, Stream stream) {
    inOrder(signatureOf(checked.spec), stream, [&](const GpuCall& on) {
      const LookupSite site{site_.group, on.memory, site_.scratch.bias, site_.witnesses, stream};
      const auto poison = [&] { on.poisonIfFailed(checked.call.output); };
      Lookup lookup(checked.call, site);
      if (route == Route::kNccl || site_.group.worldSize == 1 || !canFuse(checked.call)) {
        on.inSteps(route, poison, [&](Steps& steps) { lookup.runStaged(steps); });
      } else if (runFused(lookup, on.signature, site_.topology) > 1) {
        poison();
      }
    });
  }

  GpuSite site_;
  StreamOrder order_;
  StagedAllreduce staged_;
  GpuLinear linear_{site_};
  Patience patience_;
  decltype(Options::borrow) borrow_;
  uint64_t refusals_ = 0;
};

}  // namespace

std::shared_ptr<Engine> makeCudaEngine(Bootstrap& bootstrap, Agreement agreement,
                                       const Options& options) {
  Gpu gpu;
  bootstrap.together([&] { gpu = Gpu::open(options.device.index); });
  const GpuScope scope(gpu);
  const BesideCapture besideCapture;
  const std::optional<Hosts> hosts = agreement.hosts;
  return {new CudaEngine(bootstrap, std::move(agreement), hosts, gpu, options),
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
