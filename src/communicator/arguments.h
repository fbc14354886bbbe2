// Checks what callers pass. Each function throws std::invalid_argument, naming the argument.
#pragma once

#include "car/communicator.h"
#include "collective/chunks.h"

namespace car {

void checkMembership(int rank, int worldSize);
void checkOptions(const Options& options);

AllreduceSpec checkedSpec(const TensorView& input, const AllreduceOptions& options);

Allreduce checkedAllreduce(const TensorView& input, const TensorView& output,
                           const AllreduceOptions& options);

}  // namespace car
