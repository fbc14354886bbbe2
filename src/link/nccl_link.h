// A non-blocking NCCL communicator of our own. No call into it can hang the caller.
#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>

#include "format/numeric.h"
#include "link/bootstrap.h"
#include "link/memory.h"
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
    std::function<bool(Stream)> isIdle;
    /// Takes over GPU memory, and runs the job that frees it once no queued work can use it.
    std::function<Mapping(void*, std::function<void()>)> adopt;
    std::optional<int> maxBlocks;
    bool withWindow = false;
  };

  /// A first use of NCCL, on GPU memory.
  struct Trial {
    std::byte* memory;
    size_t bytes;
    Stream stream;
    /// Whether all ranks also send to all, which connects other transports than a sum does.
    bool withSends;
  };

  static constexpr size_t kWindowBytes = 64 * kMiB;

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

  /// Collective. If any rank fails, all abort and throw Unavailable.
  void tryOut(Bootstrap& bootstrap, const Trial& trial);

  /// Returns the memory of the symmetric window, if the link was set up with one.
  std::byte* window() const { return window_ ? window_->memory.get() : nullptr; }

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
  /// NCCL's threads use both members, so the job that ends the communicator holds them.
  struct Window {
    Mapping memory;
    nccl::Window handle = nullptr;
  };

  void openWindow(Bootstrap& bootstrap);
  void require(nccl::Result result) const;
  nccl::Result state();
  std::string describe(nccl::Result result) const;

  nccl::Api api_{};
  Setup setup_;
  Patience patience_;
  std::mutex mutex_;
  /// The communicator is null once it has been aborted.
  nccl::Comm comm_ = nullptr;
  std::shared_ptr<Window> window_;
  std::shared_future<void> aborted_;
  bool enqueuing_ = false;
};

}  // namespace car
