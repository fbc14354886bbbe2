// A non-blocking NCCL communicator of our own. No call into it can hang the caller.
#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "link/bootstrap.h"
#include "link/nccl_api.h"

namespace car {

class NcclLink {
 public:
  using Call = std::function<nccl::Result(const nccl::Api&, nccl::Comm)>;

  /// Collective, with the rank's GPU current. Throws Unavailable on all ranks if NCCL is missing or
  /// refuses the group.
  NcclLink(Bootstrap& bootstrap, bool mayLoad);
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  ~NcclLink();

  /// Returns once NCCL has queued what `call` asks for, which takes the peers when it first has to
  /// connect. `throwIfFailed` is polled meanwhile.
  void enqueue(const Call& call, const std::function<void()>& throwIfFailed);

  /// What NCCL has found wrong since, or nothing. Any thread may ask.
  std::string asyncError();

  /// Ends NCCL's kernels, later replays of them too. Any thread may call it. The work happens in
  /// the background, because it lasts until no graph holds the communicator.
  void abort(Seconds patience = Seconds(0));

 private:
  nccl::Result state();
  std::string describe(nccl::Result result) const;

  nccl::Api api_{};
  Patience patience_;
  std::mutex mutex_;
  /// Null once aborted.
  nccl::Comm comm_ = nullptr;
};

}  // namespace car
