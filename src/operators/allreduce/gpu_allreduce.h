// The parts of the allreduce on a GPU, which a fusion of it uses too.
#pragma once

#include "algorithms/fused_call.h"
#include "operators/allreduce/chunks.h"
#include "operators/gpu_call.h"

namespace car {

/// Describes the kernel that reduces a chunk with a fused method. If it fails, it fills the chunk.
FusedCall fusedCallOf(const GpuCall& on, const Chunk& chunk, Method method,
                      Codec codec = Codec::kNone);

/// Queues that kernel for a plain allreduce.
void queueSum(const FusedCall& call);

/// The hierarchical route does a reduce-scatter within each host, an encoded allreduce of each part
/// between the hosts, and an allgather within each host. All stand within one step of the whole
/// group, which a failure within this host fails.
void allreduceByHosts(const GpuCall& on, const Allreduce& call, NcclExchange& exchange);

}  // namespace car
