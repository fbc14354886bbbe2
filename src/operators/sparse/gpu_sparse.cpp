#include "operators/gpu_call.h"
#include "operators/sparse/sparse.h"

namespace car {

void SparseAllreduce::queueOnGpu(const GpuCall& on) const {
  std::vector<Layout> outputs;
  const SparseAllocator remember = [&](int64_t rows) {
    const SparseOutput made = allocate(rows);
    outputs = {flatLayout(made.indices, DType::kInt64, rows),
               flatLayout(made.values, values.dtype, rows * width)};
    return made;
  };
  const auto poison = [&] {
    for (const Layout& output : outputs) {
      on.poisonIfFailed(output);
    }
  };
  on.inSteps(poison, [&](const Steps& steps) { runInSteps(steps, remember); });
}

}  // namespace car
