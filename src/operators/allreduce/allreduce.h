// The allreduce. The norm and the linear operator each have one as a part of their call.
#pragma once

#include <optional>

#include "operators/descriptor.h"

namespace car {

/// One call of the allreduce. Its output is either its input, or does not overlap it.
struct Allreduce {
  CallPlan plan(const Topology& topology);
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  Layout input;
  Layout output;
  std::optional<Layout> bias;
  AllreduceSpec spec;
  Schedule schedule{};
};

AllreduceSpec checkedSpec(const TensorView& input, const AllreduceOptions& options);

Allreduce checkedAllreduce(const TensorView& input, const TensorView& output,
                           const AllreduceOptions& options);

/// Runs the staged form, with one of the two staged methods.
void allreduceInSteps(const Steps& steps, const Allreduce& call, Method method);

/// Runs the staged form in place, on a dense buffer that is part of a larger operator.
void allreduceInSteps(const Steps& steps, std::byte* data, const AllreduceSpec& spec);

}  // namespace car
