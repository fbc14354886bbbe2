#include "car/communicator.h"

#include <array>
#include <atomic>
#include <mutex>
#include <stdexcept>

#include "communicator/arguments.h"
#include "communicator/engine.h"
#include "communicator/tuning.h"
#include "link/log.h"
#include "link/posix.h"

namespace car {
namespace {

// Keeps a count of watchdog ticks within 31 bits.
constexpr Seconds kLongestTimeout = std::chrono::days(200);

struct Counters {
  std::atomic<uint64_t> calls{0};
  std::atomic<uint64_t> bytes{0};
};

size_t bytesOf(const Layout& tensor) {
  return tensor.count * elementBytes(tensor.dtype);
}

std::shared_ptr<Engine> makeEngine(Bootstrap& bootstrap, const Options& options, Log& log) {
  try {
    log = Log(bootstrap.rank(), bootstrap.worldSize());
    checkOptions(options);
    std::ranges::for_each(options.tunings, checkTuning);
    Agreement agreement = agree(bootstrap, options);
    std::shared_ptr<Engine> engine = options.device.type == DeviceType::kCpu
                                         ? makeCpuEngine(bootstrap, std::move(agreement))
                                         : makeCudaEngine(bootstrap, std::move(agreement), options);
    adoptTuning(bootstrap, engine->hardware(), options.tunings, engine->topology());
    bootstrap.finish();
    return engine;
  } catch (const std::exception& error) {
    log.say(Log::Level::kInfo, "set-up failed: ", error.what());
    bootstrap.abandon(error.what());
    throw;
  }
}

void describe(const Log& log, const Topology& topology, size_t workspaceBytes) {
  log.say(Log::Level::kInfo, "set up on ", topology.hardware, ", with a workspace of ",
          workspaceBytes / kMiB, " MiB", topology.tuning.ranges.empty() ? "" : " and a tuning");
  if (!topology.whyNoPeerMemory.empty()) {
    log.say(Log::Level::kInfo, "there is no peer memory: ", topology.whyNoPeerMemory);
  }
  if (!topology.whyNoNccl.empty()) {
    log.say(Log::Level::kInfo, "there is no NCCL: ", topology.whyNoNccl);
  }
}

}  // namespace

struct Communicator::Impl {
  /// The right to use the engine. A signal handler may ask for it within a wait of its own thread.
  class Turn {
   public:
    explicit Turn(Impl& impl) : impl_(impl), lock_(impl.turnMutex, std::try_to_lock) {
      if (!lock_) {
        for (Wait wait(impl.patience); !lock_.try_lock_for(kTick);) {
          wait.expired();
        }
      }
      nested_ = std::exchange(impl.busy, true);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { impl_.busy = nested_; }

    bool isNested() const { return nested_; }

    std::shared_ptr<Engine> engine() const {
      if (nested_) {
        throw Error("the communicator was called from within one of its own waits");
      }
      return impl_.openEngine();
    }

   private:
    Impl& impl_;
    std::unique_lock<std::recursive_timed_mutex> lock_;
    bool nested_ = false;
  };

  bool isForkedCopy() const { return generation != forkGeneration(); }

  Turn takeTurn() {
    throwIfForked();
    return Turn(*this);
  }

  void throwIfForked() const {
    if (isForkedCopy()) {
      throw Error("a communicator cannot be used in a forked child; make a new one there");
    }
  }

  std::shared_ptr<Engine> engineOrNull() {
    const std::scoped_lock lock(engineMutex);
    return engine;
  }

  std::shared_ptr<Engine> openEngine() {
    auto found = engineOrNull();
    if (!found) {
      throw Error("the communicator is closed; make a new one");
    }
    return found;
  }

  /// A call that breaks off leaves this rank out of step with its peers for good.
  template <class Body>
  auto failOnError(Engine& engine, const Body& body) {
    throwIfFailed(engine);
    try {
      return body();
    } catch (const Interrupted& error) {
      stop(engine, error);
      throw;
    } catch (const Unavailable&) {
      throw;
    } catch (const Error& error) {
      stop(engine, error);
      throw;
    }
  }

  void stop(Engine& current, const std::exception& error) {
    logFailure(error);
    current.stop(error.what());
  }

  void throwIfFailed(Engine& current) {
    try {
      current.throwIfFailed();
    } catch (const Error& error) {
      logFailure(error);
      throw;
    }
  }

  void logFailure(const std::exception& error) {
    if (!hasLoggedFailure.exchange(true)) {
      log.say(Log::Level::kInfo, "failed: ", error.what());
    }
  }

  /// Runs a collective call. `body` returns its route and its size.
  template <class Body>
  void call(const char* what, Stream stream, const Body& body) {
    const ProfilerRange range(what);
    const auto turn = takeTurn();
    const auto current = turn.engine();
    failOnError(*current, [&] {
      try {
        const auto [route, bytes] = body(*current);
        Counters& counters = byRoute.at(static_cast<size_t>(route));
        ++counters.calls;
        counters.bytes += bytes;
        log.say(Log::Level::kDebug, what, " of ", bytes, " bytes, route ", name(route));
      } catch (const std::logic_error& error) {
        log.say(Log::Level::kInfo, what, " was refused: ", error.what());
        current->setRefusals(++refusals, stream);
        throw;
      } catch (const std::bad_alloc&) {
        throw Error("a call ran out of host memory");
      }
    });
  }

  template <class Call>
  std::pair<Route, size_t> lookUp(Engine& current, const Checked<Call>& checked,
                                  Stream stream) const {
    const size_t bytes = bytesOf(checked.call.output);
    const Route route = fusedRoute(topology, bytes);
    current.lookUp(checked, route, stream);
    return {route, bytes};
  }

  std::pair<Route, size_t> normalize(Engine& current, const NormedAllreduce& checked,
                                     Stream stream) const {
    const Schedule chosen = schedule(topology, checked.sum.spec);
    current.normalize(checked, chosen, stream);
    return {chosen.route, bytesOf(checked.sum.output)};
  }

  Member self() const { return {rank, topology.worldSize}; }

  /// `check()` makes the call, whose size is that of `counted`.
  template <class Check>
  void rearrange(const char* what, const TensorView& counted, Stream stream, const Check& check) {
    call(what, stream, [&](Engine& current) {
      const Rearrangement checked = check();
      const MoveSchedule chosen = schedule(topology, checked.spec);
      current.rearrange(checked, chosen, stream);
      return std::pair(chosen.route, bytesOf({counted, "a tensor", Layout::Moved{}}));
    });
  }

  void refuseMessages(Engine& current, std::optional<int> dst, std::optional<int> src,
                      Stream stream) {
    if (dst || src) {
      countRefusal(refusedMessages, dst, src, self());
      current.setRefusals(refusedMessages, stream);
    }
  }

  template <class Check>
  void transfer(std::optional<int> dst, std::optional<int> src, Stream stream, const Check& check) {
    const char* oneWay = dst ? "car::send" : "car::recv";
    call(dst && src ? "car::sendRecv" : oneWay, stream, [&](Engine& current) {
      try {
        const Messages messages = check();
        return std::pair(current.transfer(messages, stream),
                         messages.sent ? bytesOf(messages.sent->tensor) : 0);
      } catch (const std::invalid_argument&) {
        refuseMessages(current, dst, src, stream);
        throw;
      }
    });
  }

  int rank = 0;
  Device device;
  Topology topology;
  Patience patience;
  size_t workspaceBytes = 0;
  int generation = forkGeneration();
  std::array<Counters, 3> byRoute;
  std::atomic<uint64_t> refusals{0};
  RefusedMessages refusedMessages;
  Log log;
  std::atomic<bool> hasLoggedFailure{false};

  std::recursive_timed_mutex turnMutex;
  bool busy = false;
  std::mutex engineMutex;
  /// Null once closed.
  std::shared_ptr<Engine> engine;
};

Communicator::Communicator(Store& store, int rank, int worldSize, const Options& options)
    : impl_(std::make_unique<Impl>()) {
  checkMembership(rank, worldSize);
  impl_->rank = rank;
  impl_->device = options.device;
  impl_->patience = {std::min(options.timeout, kLongestTimeout), options.interrupted};
  Bootstrap bootstrap(store, rank, worldSize, impl_->patience);
  impl_->engine = makeEngine(bootstrap, options, impl_->log);
  impl_->topology = impl_->engine->topology();
  impl_->workspaceBytes = impl_->engine->workspaceBytes();
  describe(impl_->log, impl_->topology, impl_->workspaceBytes);
}

void Communicator::decline(Store& store, int rank, const std::string& reason) {
  Bootstrap(store, rank, rank + 1, {}).abandon(reason);
}

Communicator::~Communicator() {
  if (impl_->isForkedCopy()) {
    // Its threads and its GPU context stayed in the parent.
    [[maybe_unused]] const Impl* leaked = impl_.release();
    return;
  }
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // It is closed all the same.
  }
}

int Communicator::rank() const {
  return impl_->rank;
}

int Communicator::worldSize() const {
  return impl_->topology.worldSize;
}

Device Communicator::device() const {
  return impl_->device;
}

const std::string& Communicator::hardware() const {
  return impl_->topology.hardware;
}

void Communicator::allreduce(const TensorView& input, const TensorView& output,
                             const AllreduceOptions& options, Stream stream) {
  impl_->call("car::allreduce", stream, [&](Engine& engine) {
    const Allreduce call = checkedAllreduce(input, output, options);
    const Schedule chosen = schedule(impl_->topology, call.spec);
    engine.allreduce(call, chosen, stream);
    return std::pair(chosen.route, bytesOf(call.output));
  });
}

void Communicator::embedding(const Shard& shard, const TensorView& indices,
                             const TensorView& output, OutOfRange outOfRange, Stream stream) {
  impl_->call("car::embedding", stream, [&](Engine& engine) {
    return impl_->lookUp(
        engine, checkedEmbedding(shard, indices, output, outOfRange, impl_->topology), stream);
  });
}

void Communicator::embeddingBags(std::span<const Shard> shards, const TensorView& indices,
                                 const TensorView& offsets, const TensorView& output,
                                 const BagOptions& options, Stream stream) {
  impl_->call("car::embeddingBags", stream, [&](Engine& engine) {
    return impl_->lookUp(
        engine, checkedBags(shards, indices, offsets, output, options, impl_->topology), stream);
  });
}

void Communicator::sparseAllreduce(const TensorView& indices, const TensorView& values,
                                   int64_t tableRows, const SparseAllocator& allocate,
                                   const SparseOptions& options, Stream stream) {
  impl_->call("car::sparseAllreduce", stream, [&](Engine& engine) {
    const auto checked = checkedSparse(indices, values, tableRows, options);
    // Ranks differ in their sizes, so those cannot decide.
    const Route route = fusedRoute(impl_->topology, 0);
    engine.sparseAllreduce(checked, allocate, route, stream);
    return std::pair(route, bytesOf(checked.call.values));
  });
}

void Communicator::allreduceRmsNorm(const TensorView& input, const TensorView& weight,
                                    const TensorView& normed, const TensorView& residualOut,
                                    const NormOptions& options, Stream stream) {
  impl_->call("car::allreduceRmsNorm", stream, [&](Engine& engine) {
    return impl_->normalize(engine, checkedNorm(input, weight, normed, residualOut, options),
                            stream);
  });
}

void Communicator::allreduceRmsNormFp8(const TensorView& input, const TensorView& weight,
                                       const Fp8Output& normed, const TensorView& residualOut,
                                       const NormOptions& options, Stream stream) {
  impl_->call("car::allreduceRmsNormFp8", stream, [&](Engine& engine) {
    return impl_->normalize(engine, checkedNorm(input, weight, normed, residualOut, options),
                            stream);
  });
}

void Communicator::linear(const Matrix& input, const Matrix& weight, const TensorView& output,
                          const LinearOptions& options, Stream stream) {
  impl_->call("car::linear", stream, [&](Engine& engine) {
    const Linear call = checkedLinear(input, weight, output, options);
    const TilePlan plan = TilePlan::of(impl_->topology, call.sum.spec, input.rows, weight.rows);
    engine.linear(call, plan, stream);
    return std::pair(plan.route, bytesOf(call.sum.output));
  });
}

void Communicator::reduceScatter(const TensorView& input, const TensorView& output,
                                 const ReduceScatterOptions& options, Stream stream) {
  impl_->rearrange("car::reduceScatter", input, stream,
                   [&] { return checkedReduceScatter(input, output, options, impl_->self()); });
}

void Communicator::allGather(const TensorView& input, const TensorView& output,
                             const AllGatherOptions& options, Stream stream) {
  impl_->rearrange("car::allGather", output, stream,
                   [&] { return checkedAllGather(input, output, options, impl_->self()); });
}

void Communicator::allToAll(const TensorView& input, const TensorView& output,
                            const AllToAllOptions& options, Stream stream) {
  impl_->rearrange("car::allToAll", input, stream,
                   [&] { return checkedAllToAll(input, output, options, impl_->self()); });
}

void Communicator::broadcast(const TensorView& tensor, int root, Stream stream) {
  impl_->rearrange("car::broadcast", tensor, stream,
                   [&] { return checkedBroadcast(tensor, root, impl_->self()); });
}

void Communicator::send(const TensorView& input, int peer, Stream stream) {
  impl_->transfer(peer, std::nullopt, stream,
                  [&] { return checkedSend(input, peer, impl_->self()); });
}

void Communicator::recv(const TensorView& output, int peer, Stream stream) {
  impl_->transfer(std::nullopt, peer, stream,
                  [&] { return checkedRecv(output, peer, impl_->self()); });
}

void Communicator::sendRecv(const TensorView& input, int dst, const TensorView& output, int src,
                            Stream stream) {
  impl_->transfer(dst, src, stream,
                  [&] { return checkedSendRecv(input, dst, output, src, impl_->self()); });
}

Plan Communicator::explain(const TensorView& input, const AllreduceOptions& options) const {
  return car::explain(impl_->topology, checkedSpec(input, options));
}

Stats Communicator::stats() const {
  const auto on = [&](Route route) {
    const Counters& counters = impl_->byRoute.at(static_cast<size_t>(route));
    return Stats::Traffic{counters.calls, counters.bytes};
  };
  return {.custom = on(Route::kCustom),
          .nccl = on(Route::kNccl),
          .workspaceBytes = impl_->workspaceBytes,
          .refusals = impl_->refusals,
          .hierarchical = impl_->topology.ranksOnHost > 0 ? std::optional(on(Route::kHierarchical))
                                                          : std::nullopt};
}

std::shared_ptr<void> Communicator::allocate(size_t bytes) {
  const auto turn = impl_->takeTurn();
  const auto engine = turn.engine();
  return impl_->failOnError(*engine, [&] { return engine->allocate(bytes); });
}

void Communicator::refuse(Stream stream) noexcept {
  refuseMessages(std::nullopt, std::nullopt, stream);
}

void Communicator::refuseMessages(std::optional<int> dst, std::optional<int> src,
                                  Stream stream) noexcept {
  try {
    const auto turn = impl_->takeTurn();
    impl_->refuseMessages(*turn.engine(), dst, src, stream);
    turn.engine()->setRefusals(++impl_->refusals, stream);
  } catch (const std::exception&) {
    cancel();
  }
}

void Communicator::check(bool wait, Stream stream) {
  impl_->throwIfForked();
  const auto engine = impl_->openEngine();
  if (wait) {
    const auto turn = impl_->takeTurn();
    try {
      turn.engine()->drain(stream);
    } catch (const Error& error) {
      impl_->stop(*engine, error);
      throw;
    }
  }
  impl_->throwIfFailed(*engine);
  engine->throwIfComplained();
}

void Communicator::cancel() noexcept {
  if (const auto engine = impl_->isForkedCopy() ? nullptr : impl_->engineOrNull()) {
    engine->stop("the communicator was cancelled");
  }
}

void Communicator::close(Stream stream) {
  if (impl_->isForkedCopy()) {
    return;
  }
  if (!std::unique_lock(impl_->turnMutex, std::chrono::seconds(1))) {
    cancel();
  }
  const auto turn = impl_->takeTurn();
  const auto engine = impl_->engineOrNull();
  if (!engine) {
    return;
  }
  bool interrupted = false;
  try {
    if (turn.isNested()) {
      cancel();
    } else {
      errorOf([&] { engine->drain(stream); });
    }
  } catch (const Interrupted&) {
    cancel();
    interrupted = true;
  }
  {
    const std::scoped_lock lock(impl_->engineMutex);
    impl_->engine.reset();
  }
  errorOf([&] { engine->close(); });
  impl_->log.say(Log::Level::kInfo, "closed");
  if (interrupted) {
    throw Interrupted();
  }
}

}  // namespace car
