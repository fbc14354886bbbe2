#include "link/nccl_link.h"

#include <sys/statvfs.h>

#include <utility>

#include "format/text.h"
#include "link/background.h"
#include "link/message.h"

namespace car {
namespace {

constexpr Seconds kTeardownPatience{2};

// Earlier symmetric kernels ignore an abort, so a wait in them would have no deadline.
void requireWindows(const nccl::Api& api) {
  constexpr int kFirstVersion = 22907;
  int version = 0;
  api.getVersion(&version);
  if (version < kFirstVersion) {
    throw Error(concat("a symmetric window needs NCCL 2.29.7, and this is ", version / 10000, ".",
                       version / 100 % 100, ".", version % 100));
  }
  if (api.memAlloc == nullptr || api.memFree == nullptr || api.commWindowRegister == nullptr) {
    throw Error("this build of NCCL does not export its functions for symmetric windows");
  }
}

}  // namespace

NcclLink::NcclLink(Bootstrap& bootstrap, const Setup& setup)
    : setup_(setup), patience_(bootstrap.patience()) {
  nccl::UniqueId id{};
  bootstrap.together([&] {
    api_ = setup.findApi();
    if (setup.withWindow) {
      requireWindows(api_);
    }
    if (bootstrap.rank() == 0) {
      require(api_.getUniqueId(&id));
    }
  });
  const auto ids = bootstrap.allGather(MessageWriter().put(id).bytes());
  id = MessageReader(ids[0]).get<nccl::UniqueId>();
  try {
    bootstrap.together([&] {
      nccl::Config config;
      config.maxCtas = setup.maxBlocks.value_or(config.maxCtas);
      const nccl::Result started =
          api_.commInitRankConfig(&comm_, bootstrap.worldSize(), id, bootstrap.rank(), &config);
      if (comm_ == nullptr) {
        throw Error(describe(started));
      }
      enqueue([&](const nccl::Api& /*api*/, nccl::Comm /*comm*/) { return started; },
              [&](Seconds /*waited*/) { bootstrap.throwIfPeerGaveUp(); });
    });
    if (setup.withWindow) {
      openWindow(bootstrap);
    }
  } catch (...) {
    abort(kTeardownPatience);
    throw;
  }
}

// Unlike aborting, destroying lets the last sends reach the peers. Either is waited for, since NCCL
// frees its memory in a thread of its own, which would break a capture that has begun meanwhile.
NcclLink::~NcclLink() {
  if (aborted_.valid()) {
    aborted_.wait_for(kTeardownPatience);
  } else if (comm_ != nullptr) {
    runInBackground([onGpu = setup_.onGpu, destroy = api_.commDestroy, comm = comm_,
                     window = window_] { onGpu([&] { destroy(comm); }); },
                    kTeardownPatience);
  }
}

void NcclLink::openWindow(Bootstrap& bootstrap) {
  window_ = std::make_shared<Window>();
  bootstrap.together([&] {
    void* memory = nullptr;
    require(api_.memAlloc(&memory, kWindowBytes));
    window_->memory = setup_.adopt(memory, [release = api_.memFree, memory] { release(memory); });
  });
  bootstrap.together([&] {
    enqueue(
        [&](const nccl::Api& api, nccl::Comm comm) {
          const nccl::Result result = api.commWindowRegister(
              comm, window(), kWindowBytes, &window_->handle, nccl::kSymmetricWindow);
          // Unlike NCCL's other calls, this one reports success while it is still in progress.
          return result == nccl::kSuccess ? nccl::kInProgress : result;
        },
        [&](Seconds /*waited*/) { bootstrap.throwIfPeerGaveUp(); });
    if (window_->handle == nullptr) {
      throw Error("NCCL has no symmetric memory between these GPUs");
    }
  });
}

void NcclLink::require(nccl::Result result) const {
  if (result != nccl::kSuccess) {
    throw Error(describe(result));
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

void NcclLink::enqueue(const Call& call, const std::function<void(Seconds)>& throwIfFailed) {
  enqueuing_ = true;
  nccl::Result result = nccl::kInProgress;
  {
    const std::scoped_lock lock(mutex_);
    if (comm_ != nullptr) {
      result = call(api_, comm_);
    }
  }
  // An aborted link stays in progress, so that the caller's own reason is the one thrown.
  for (Wait wait(patience_); result == nccl::kInProgress; result = state()) {
    throwIfFailed(wait.waited());
    if (wait.expired()) {
      throw Error(concat("timed out after ", patience_.timeout.count(),
                         " s waiting for NCCL to connect to the other ranks"));
    }
    wait.pause();
  }
  enqueuing_ = false;
  if (result != nccl::kSuccess) {
    throwIfFailed({});
    throw Error(describe(result));
  }
}

bool NcclLink::mayLackSharedMemory() {
  constexpr size_t kAmple = 1024 * kMiB;
  struct statvfs room{};
  return statvfs("/dev/shm", &room) != 0 || room.f_bavail * room.f_frsize < kAmple;
}

void NcclLink::tryOut(Bootstrap& bootstrap, const Trial& trial) {
  std::byte* memory = trial.memory;
  const size_t bytes = trial.bytes;
  Stream stream = trial.stream;
  const auto look = [&](Seconds /*waited*/) { bootstrap.throwIfPeerGaveUp(); };
  const Call sum = [&](const nccl::Api& api, nccl::Comm comm) {
    return api.allReduce(memory, memory, bytes, nccl::kByteType, nccl::opOf(ReduceOp::kSum), comm,
                         stream);
  };
  const Call toAll = [&](const nccl::Api& api, nccl::Comm comm) {
    const size_t piece = bytes / 2 / bootstrap.worldSize();
    api.groupStart();
    for (int peer = 0; peer < bootstrap.worldSize(); ++peer) {
      std::byte* pair = memory + (2 * peer * piece);
      api.send(pair, piece, nccl::kByteType, peer, comm, stream);
      api.recv(pair + piece, piece, nccl::kByteType, peer, comm, stream);
    }
    return api.groupEnd();
  };
  try {
    bootstrap.together([&] {
      enqueue(sum, look);
      if (trial.withSends) {
        enqueue(toAll, look);
      }
      for (Wait wait(patience_); !setup_.isIdle(stream); wait.pause()) {
        look(wait.waited());
        if (const std::string error = asyncError(); !error.empty() || wait.expired()) {
          throw Error(error.empty() ? "timed out in a first call of NCCL" : error);
        }
      }
    });
    hasMetOpposite = trial.withSends;
  } catch (...) {
    abort(kTeardownPatience);
    throw;
  }
}

std::string NcclLink::asyncError() {
  const nccl::Result result = state();
  return result == nccl::kSuccess || result == nccl::kInProgress ? "" : describe(result);
}

// The abort ends NCCL's launching thread first, and may then wait for a graph, so this times out.
void NcclLink::awaitAbort() {
  if (!std::exchange(enqueuing_, false)) {
    return;
  }
  std::unique_lock lock(mutex_);
  const std::shared_future<void> aborted = aborted_;
  lock.unlock();
  if (aborted.valid()) {
    aborted.wait_for(std::chrono::seconds(1));
  }
}

void NcclLink::abort(Seconds patience) {
  nccl::Comm comm = nullptr;
  const auto done = std::make_shared<std::promise<void>>();
  {
    const std::scoped_lock lock(mutex_);
    comm = std::exchange(comm_, nullptr);
    if (comm != nullptr) {
      aborted_ = done->get_future();
    }
  }
  if (comm != nullptr) {
    runInBackground(
        [onGpu = setup_.onGpu, abort = api_.commAbort, comm, done, window = window_] {
          onGpu([&] { abort(comm); });
          done->set_value();
        },
        patience);
  }
}

}  // namespace car
