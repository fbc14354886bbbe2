// Runs calls on the CPU, over shared memory, before it returns.

#include "collective/cpu_lookups.h"
#include "collective/staged_allreduce.h"
#include "communicator/engine.h"
#include "compute/cpu_compute.h"
#include "compute/cpu_norm.h"
#include "compute/cpu_rows.h"
#include "exchange/shm_channels.h"
#include "exchange/shm_exchange.h"
#include "link/posix.h"

namespace car {
namespace {

constexpr size_t kScratchBytes = 1 * kMiB;

Borrowed borrowOnHost(size_t bytes) {
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

class CpuEngine final : public Engine {
 public:
  CpuEngine(Agreement agreement, const Patience& patience)
      : topology_(std::move(agreement.topology)),
        neighbours_(std::move(agreement.neighbours)),
        desks_(*neighbours_, patience,
               ShmExchange::roomBytes(topology_.worldSize) +
                   ShmChannels::roomBytes(topology_.worldSize)),
        exchange_(desks_, neighbours_->userHeaps),
        channels_(desks_, ShmExchange::roomBytes(topology_.worldSize), compute_),
        scratch_(Scratch::kBuffers * kScratchBytes),
        staged_(neighbours_->mesh.rank(), topology_.worldSize,
                Scratch::in(scratch_.data(), kScratchBytes)) {
    neighbours_->mesh.onWait([this] { desks_.throwIfFailed(); });
  }

  Topology& topology() override { return topology_; }
  std::string hardware() const override { return processorName() + ", shared memory"; }
  size_t workspaceBytes() const override { return desks_.workspaceBytes() + scratch_.size(); }

  void allreduce(const Allreduce& call, Schedule schedule, Stream /*stream*/) override {
    announce(signatureOf(call.spec));
    staged_.run(call, schedule.method, exchange_, compute_);
  }

  void normalize(const NormedAllreduce& call, Schedule schedule, Stream /*stream*/) override {
    announce(signatureOf(call.spec));
    staged_.run(call.sum, schedule.method, exchange_, compute_);
    normalizeOnCpu(call.task);
  }

  void linear(const Linear& call, const TilePlan& plan, Stream /*stream*/) override {
    if (!call.multiplyOnCpu) {
      throw std::invalid_argument("multiplyOnCpu is needed, since the CPU engine has no GEMM");
    }
    call.multiplyOnCpu();
    announce(signatureOf(call.spec));
    staged_.run(call.sum, plan.scheduleOf(topology_, call.sum.spec).method, exchange_, compute_);
  }

  void rearrange(const Rearrangement& call, MoveSchedule /*schedule*/, Stream /*stream*/) override {
    Steps steps = open(call.signature);
    CpuRows rows;
    car::rearrange(call, steps, rows);
  }

  Route transfer(const Messages& messages, Stream /*stream*/) override {
    channels_.transfer(messages, refusals_);
    return Route::kCustom;
  }

  Mapping allocate(size_t bytes) override {
    announce(signatureOf(DigestedSpec{.kind = Operator::kAllocate}));
    exchange_.meet();
    HostMemory memory;
    return neighbours_->userHeaps.allocate(neighbours_->mesh, memory, bytes, refusals_);
  }

  void lookUp(const Checked<Embedding>& checked, Route /*route*/, Stream /*stream*/) override {
    Steps steps = open(checked.spec);
    lookUpOnCpu(checked.call, steps);
  }

  void lookUp(const Checked<EmbeddingBags>& checked, Route /*route*/, Stream /*stream*/) override {
    Steps steps = open(checked.spec);
    lookUpOnCpu(checked.call, steps);
  }

  void sparseAllreduce(const Checked<SparseAllreduce>& checked, const SparseAllocator& allocate,
                       Route /*route*/, Stream /*stream*/) override {
    Steps steps = open(checked.spec);
    CpuRows rows;
    allreduceRows(checked.call, allocate, steps, rows);
  }

  void setRefusals(uint64_t count, Stream /*stream*/) override { refusals_ = count; }
  void setRefusals(const RefusedMessages& refused, Stream /*stream*/) override {
    channels_.setRefused(refused);
  }
  void drain(Stream /*stream*/) override {}
  void close() override { neighbours_->roster.leave(); }
  void throwIfFailed() override { desks_.throwIfFailed(); }
  void throwIfComplained() override {}
  void stop(const std::string& reason) override { desks_.stop(reason); }

 private:
  void announce(Signature signature) {
    signature.refusals = refusals_;
    exchange_.announce(signature);
  }

  Steps open(const DigestedSpec& spec) { return open(signatureOf(spec)); }

  Steps open(const Signature& signature) {
    announce(signature);
    return {neighbours_->mesh.rank(),
            topology_,
            exchange_,
            compute_,
            memory_,
            Scratch::in(scratch_.data(), kScratchBytes)};
  }

  Topology topology_;
  std::unique_ptr<Neighbours> neighbours_;
  CpuCompute compute_;
  Desks desks_;
  ShmExchange exchange_;
  ShmChannels channels_;
  MemoryAccess memory_{borrowOnHost, std::memcpy};
  std::vector<std::byte> scratch_;
  StagedAllreduce staged_;
  uint64_t refusals_ = 0;
};

}  // namespace

std::shared_ptr<Engine> makeCpuEngine(Bootstrap& bootstrap, Agreement agreement) {
  if (!agreement.neighbours) {
    throw Unsupported("a CPU communicator needs shared memory between all its ranks, but " +
                      agreement.topology.whyNoPeerMemory +
                      "; use torch.distributed's gloo backend for this group");
  }
  return std::make_shared<CpuEngine>(std::move(agreement), bootstrap.patience());
}

}  // namespace car
