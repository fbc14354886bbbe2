#include "link/nccl_link.h"

#include <utility>

#include "format/text.h"
#include "link/background.h"
#include "link/cuda_api.h"
#include "link/message.h"

namespace car {
namespace {

constexpr Seconds kTeardownPatience{2};

}  // namespace

NcclLink::NcclLink(Bootstrap& bootstrap, bool mayLoad) : patience_(bootstrap.patience()) {
  nccl::UniqueId id{};
  bootstrap.together([&] {
    api_ = nccl::findApi(mayLoad);
    if (bootstrap.rank() == 0) {
      if (const nccl::Result result = api_.getUniqueId(&id); result != nccl::kSuccess) {
        throw Error(describe(result));
      }
    }
  });
  const auto ids = bootstrap.allGather(MessageWriter().put(id).bytes());
  id = MessageReader(ids[0]).get<nccl::UniqueId>();
  try {
    bootstrap.together([&] {
      nccl::Config config;
      const nccl::Result started =
          api_.commInitRankConfig(&comm_, bootstrap.worldSize(), id, bootstrap.rank(), &config);
      if (comm_ == nullptr) {
        throw Error(describe(started));
      }
      enqueue([&](const nccl::Api& /*api*/, nccl::Comm /*comm*/) { return started; },
              [&] { bootstrap.throwIfPeerGaveUp(); });
    });
  } catch (...) {
    abort(kTeardownPatience);
    throw;
  }
}

// Unlike aborting, destroying lets the last sends reach the peers.
NcclLink::~NcclLink() {
  if (comm_ != nullptr) {
    runInBackground(
        [destroy = api_.commDestroy, comm = comm_] {
          const BesideCapture besideCapture;
          destroy(comm);
        },
        kTeardownPatience);
  }
}

std::string NcclLink::describe(nccl::Result result) const {
  const std::string detail = api_.getLastError(nullptr);
  return concat("NCCL reports: ", api_.getErrorString(result),
                detail.empty() ? "" : " (" + detail + ")");
}

nccl::Result NcclLink::state() {
  const std::scoped_lock lock(mutex_);
  if (comm_ == nullptr) {
    return nccl::kInProgress;
  }
  nccl::Result found = nccl::kSuccess;
  const nccl::Result asked = api_.commGetAsyncError(comm_, &found);
  return asked != nccl::kSuccess ? asked : found;
}

void NcclLink::enqueue(const Call& call, const std::function<void()>& throwIfFailed) {
  nccl::Result result = nccl::kInProgress;
  {
    const std::scoped_lock lock(mutex_);
    if (comm_ != nullptr) {
      result = call(api_, comm_);
    }
  }
  // An aborted link stays in progress, so that the caller's own reason is the one thrown.
  for (Wait wait(patience_); result == nccl::kInProgress; result = state()) {
    throwIfFailed();
    if (wait.expired()) {
      throw Error(concat("timed out after ", patience_.timeout.count(),
                         " s waiting for NCCL to connect to the other ranks"));
    }
    wait.pause();
  }
  if (result != nccl::kSuccess) {
    throwIfFailed();
    throw Error(describe(result));
  }
}

std::string NcclLink::asyncError() {
  const nccl::Result result = state();
  return result == nccl::kSuccess || result == nccl::kInProgress ? "" : describe(result);
}

void NcclLink::abort(Seconds patience) {
  nccl::Comm comm = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    comm = std::exchange(comm_, nullptr);
  }
  if (comm != nullptr) {
    runInBackground(
        [abort = api_.commAbort, comm] {
          const BesideCapture besideCapture;
          abort(comm);
        },
        patience);
  }
}

}  // namespace car
