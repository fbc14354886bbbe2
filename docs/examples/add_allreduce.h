// The descriptor of the fusion that docs/architecture.md builds: the allreduce of `first + second`.
#pragma once

#include "operators/allreduce/allreduce.h"
#include "operators/checks.h"

namespace car {

struct AddAllreduce {
  CallPlan plan(const Topology& topology) { return sum.plan(topology); }

  void runOnCpu(const CpuCall& on) const {
    addLocally(on.compute);
    sum.runOnCpu(on);
  }

  void queueOnGpu(const GpuCall& on) const;

  void addLocally(Compute& compute) const {
    const std::array<const std::byte*, 2> terms{first, second};
    compute.reduce(terms, sum.output.data, sum.spec.count, {sum.spec.dtype, ReduceOp::kSum, {}});
  }

  std::byte* first;
  std::byte* second;
  /// This allreduce works in place, on the output.
  Allreduce sum;
};

inline AddAllreduce checkedAddAllreduce(const TensorView& first, const TensorView& second,
                                        const TensorView& output) {
  const Allreduce sum = checkedAllreduce(output, output, {});
  const auto checkedTerm = [&](const TensorView& view, const char* argument) {
    const Layout term = likeInput(view, argument, output);
    if (!term.isFlat(kVectorBytes) || term.overlaps(sum.output)) {
      refuse(argument, " must be dense, aligned to 16 bytes, and apart from output");
    }
    return term.data;
  };
  if (!sum.output.isFlat(kVectorBytes) || sum.output.bytes() > kChunkBytes) {
    refuse("output must be dense, aligned to 16 bytes, and 16 MiB at most");
  }
  return {checkedTerm(first, "first"), checkedTerm(second, "second"), sum};
}

}  // namespace car
