// A non-blocking NCCL communicator of our own. No call into it can hang the caller.
#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>

#include "link/bootstrap.h"
#include "link/nccl_api.h"

namespace car {

class NcclLink {
 public:
  using Call = std::function<nccl::Result(const nccl::Api&, nccl::Comm)>;

  /// What a link needs from outside. Tests replace NCCL and the GPU here.
  struct Setup {
    /// Throws Error if there is no NCCL.
    std::function<nccl::Api()> findApi;
    /// Runs a job with the rank's GPU current. Threads that outlive the link call it.
    std::function<void(const std::function<void()>&)> onGpu;
    std::optional<int> maxBlocks;
  };

  /// Collective, on the current GPU. Throws Unavailable on all ranks if NCCL is missing or refuses.
  NcclLink(Bootstrap& bootstrap, const Setup& setup);
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  ~NcclLink();

  /// Returns once NCCL has queued what `call` asks for. If NCCL first has to connect, that needs
  /// the peers. `throwIfFailed` is polled meanwhile, with the time waited so far.
  void enqueue(const Call& call, const std::function<void(Seconds)>& throwIfFailed);

  /// Whether /dev/shm may be too small when NCCL connects, which it does only at its first calls.
  static bool mayLackSharedMemory();

  /// Collective. Tries NCCL on GPU `memory`. If any rank fails, all abort and throw Unavailable.
  void tryOut(Bootstrap& bootstrap, std::byte* memory, size_t bytes, Stream stream);

  /// Returns NCCL's asynchronous error, or an empty string. Any thread may call it.
  std::string asyncError();

  /// Ends NCCL's kernels, later replays of them too. Any thread may call it. The work happens in
  /// the background, because it lasts until no graph holds the communicator.
  void abort(Seconds patience = Seconds(0));

  /// NCCL launches from a thread of its own. So after an `enqueue` that threw, a kernel may still
  /// come until the abort has ended that thread. This waits up to a second for that.
  void awaitAbort();

  /// Whether NCCL has connected this rank, either way, to the one that is half the group away.
  bool hasMetOpposite = false;

 private:
  nccl::Result state();
  std::string describe(nccl::Result result) const;

  nccl::Api api_{};
  decltype(Setup::onGpu) onGpu_;
  Patience patience_;
  std::mutex mutex_;
  /// The communicator is null once it has been aborted.
  nccl::Comm comm_ = nullptr;
  std::shared_future<void> aborted_;
  bool enqueuing_ = false;
};

}  // namespace car
