// The parts of the norm on a GPU that a fusion of it uses.
#pragma once

#include "operators/gpu_call.h"
#include "operators/norm/norm.h"
#include "operators/norm/norm_kernels.h"

namespace car {

/// Whether the norm runs inside the allreduce's kernels. All ranks get the same answer.
bool isFused(const NormedAllreduce& call, const GpuCall& on);

/// Whether the norm, as a step of its own, would hold its rows in registers.
bool holdsRows(const NormedAllreduce& call);

using NormCopies = std::array<Borrowed, 3>;

/// `copies` keeps any inputs that had to be copied.
FlatNorm flatten(const NormTask& task, const GpuCall& on, NormCopies& copies);

/// Whether the call is a single kernel with a plain epilogue, which a fusion may replace.
bool isOnePlainKernel(const NormedAllreduce& call, const GpuCall& on);

/// Queues such a call with `kernel` in the place of `fusedNorm`. That kernel must have the same
/// grid, so that ranks may differ in which of the two they run.
void queueWithKernel(const NormedAllreduce& call, const GpuCall& on,
                     const std::function<void(const FusedCall&, const FlatNorm&)>& kernel);

}  // namespace car
