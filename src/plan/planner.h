// Which route and algorithm a call takes, and why: pure functions of what all ranks share.
#pragma once

#include "plan/kernels.h"

namespace car {

struct Schedule {
  Route route;
  Method method;
  /// A fused kernel takes at most this many blocks.
  int blocks = kMaxBlocks;
};

/// Returns the size above which NCCL takes a sum, unless the user or a tuning has set another.
size_t defaultMaxBytes(const Topology& topology);

/// Returns the custom route's schedule. With `inPlace`, peers can read the input.
Schedule customSchedule(const Topology& topology, const AllreduceSpec& spec, bool inPlace = false);

/// Whether NCCL's own allreduce would take the call through the group's symmetric window.
bool usesNcclWindow(const Topology& topology, const AllreduceSpec& spec);

/// Throws std::invalid_argument if the group cannot run the algorithm that `spec` asks for.
Schedule schedule(const Topology& topology, const AllreduceSpec& spec);

/// Returns the group that sums a part on the hierarchical route, which has one rank of each host.
Topology betweenHosts(const Topology& topology);

/// Returns the route of a table or linear call whose output has `bytes`. NCCL would send more and
/// fuse nothing, so with heaps it takes only calls above a `max_bytes` that the user has set.
Route fusedRoute(const Topology& topology, size_t bytes);

/// Returns the route of a collective that reduces nothing, and so has the same bits on any route.
Route moveRoute(const Topology& topology, size_t bytes);

/// Returns the size up to which the rows of a lookup may be pushed.
size_t rowsPushedUpTo(const Topology& topology);

/// Describes what `schedule` chooses, and why.
Plan explain(const Topology& topology, const AllreduceSpec& spec);

}  // namespace car
