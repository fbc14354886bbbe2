// A rank's place in a group that has the same number of ranks on each of its hosts.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace car {

struct Hosts {
  /// `ids` has each rank's host. Returns nothing unless there are several hosts, each with the same
  /// number of ranks, from 2 to kMaxPeers.
  static std::optional<Hosts> of(std::span<const std::string> ids, int rank);

  /// These are the ranks on this rank's host, in rising order. This rank is at index `place`.
  std::vector<int> neighbours;
  int place = 0;
  /// These are the ranks at that place on each host. This rank is at index `host`.
  std::vector<int> counterparts;
  int host = 0;
};

}  // namespace car
