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

  nccl::Config config;
  std::atomic<int> destroys = 0;
  std::atomic<int> aborts = 0;
  /// This counts the destroys and aborts on a thread that had not selected the rank's GPU.
  std::atomic<int> callsWithoutGpu = 0;
};

}  // namespace car::test
