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

/// The group that a part is summed in on the hierarchical route: one rank of each host.
Topology betweenHosts(const Topology& topology);

/// For a call on tables, or a linear one, whose output has `bytes`. NCCL would send more, and fuse
/// nothing, so where there are heaps it takes only what is above a `max_bytes` that was asked for.
Route fusedRoute(const Topology& topology, size_t bytes);

/// Up to this size, the rows of a lookup may be pushed.
size_t rowsPushedUpTo(const Topology& topology);

/// `schedule`, for people.
Plan explain(const Topology& topology, const AllreduceSpec& spec);

}  // namespace car
