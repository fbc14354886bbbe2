// Which route and algorithm a call takes, and why: pure functions of what all ranks share.
#pragma once

#include "plan/kernels.h"

namespace car {

inline constexpr size_t kDefaultMaxBytes = 8 * kMiB;

struct Schedule {
  Route route;
  Method method;
};

/// Throws std::invalid_argument if the group cannot run the algorithm that `spec` asks for.
Schedule schedule(const Topology& topology, const AllreduceSpec& spec);

/// Returns the group that sums a part on the hierarchical route, which has one rank of each host.
Topology betweenHosts(const Topology& topology);

/// Returns the route of a table or linear call whose output has `bytes`. NCCL would send more and
/// fuse nothing, so with heaps it takes only calls above a `max_bytes` that the user has set.
Route fusedRoute(const Topology& topology, size_t bytes);

/// Returns the size up to which the rows of a lookup may be pushed.
size_t rowsPushedUpTo(const Topology& topology);

/// Describes what `schedule` chooses, and why.
Plan explain(const Topology& topology, const AllreduceSpec& spec);

}  // namespace car
