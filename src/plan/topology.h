// What set-up found out about a group. It is the same on all ranks, so plans may depend on it.
#pragma once

#include <string>

#include "car/communicator.h"
#include "device/limits.h"

namespace car {

struct Topology {
  int worldSize = 1;
  DeviceType device = DeviceType::kCpu;
  bool deterministic = false;
  std::optional<size_t> maxBytes{};
  /// Whether a GPU group's heaps are in pinned host memory, for want of peer memory.
  bool heapsOnHost = false;
  /// These say why a GPU group lacks peer memory or NCCL. Each is empty if the group has it.
  std::string whyNoPeerMemory{};
  std::string whyNoNccl{};
  /// This many ranks share each host's heaps. It is 0 unless the group has the hierarchical route.
  int ranksOnHost = 0;
  bool peersOverPcie = false;
  /// This is the major compute capability of the oldest GPU.
  int generation = 0;
  /// The reason is empty unless a tuning has asked for a window in vain.
  bool hasNcclWindow = false;
  std::string whyNoNcclWindow{};
  std::string hardware{};
  /// The tuning is empty unless one was given for this hardware.
  Tuning tuning{};
  /// This is the limit that the user has set on the blocks of a kernel that waits.
  std::optional<int> maxBlocks{};

  bool hasHeaps() const { return whyNoPeerMemory.empty() || heapsOnHost; }

  /// Ranks that share a GPU count as joined by NVLink.
  bool hasNvlinkHeaps() const { return whyNoPeerMemory.empty() && !heapsOnHost && !peersOverPcie; }

  /// Pushed moves and lookups give one block the headers, and need another for their data.
  bool hasBlockForHeaders() const { return maxBlocks != 1; }

  /// Whether no call runs a kernel over the heaps, or NCCL.
  bool isLocal() const { return device == DeviceType::kCpu || worldSize == 1; }
};

}  // namespace car
