// An NCCL that moves no data and needs no GPU. It records what is asked of it, and fails on demand.
#pragma once

#include <atomic>

#include "link/nccl_link.h"

namespace car::test {

/// A process has one, since NCCL's functions have no context.
struct MockNccl {
  static constexpr nccl::Result kSystemError = 2;

  static MockNccl& instance();

  /// Gives a link this NCCL, and a stand-in for the GPU.
  static NcclLink::Setup setup(std::optional<int> maxBlocks = {});

  /// Starting a communicator gives the first result, and asking for its state the second.
  std::atomic<nccl::Result> started = nccl::kSuccess;
  std::atomic<nccl::Result> state = nccl::kSuccess;

  int version = 23203;
  /// Without this, registering a window succeeds and gives none, as in NCCL.
  bool hasSymmetricMemory = true;

  nccl::Config config;
  int sums = 0;
  int sends = 0;
  /// This is the memory that was last registered, and the other counts the allocations not yet
  /// freed.
  void* registered = nullptr;
  std::atomic<int> allocations = 0;
  /// This counts the frees that came before the communicator had ended.
  std::atomic<int> earlyFrees = 0;
  std::atomic<int> destroys = 0;
  std::atomic<int> aborts = 0;
  /// This counts the destroys and aborts on a thread that had not selected the rank's GPU.
  std::atomic<int> callsWithoutGpu = 0;
};

}  // namespace car::test
