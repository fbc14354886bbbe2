#include "operators/sparse/sparse.h"

#include "format/hash.h"
#include "operators/checks.h"

namespace car {

SparseAllreduce checkedSparse(const TensorView& indices, const TensorView& values,
                              int64_t tableRows, const SparseAllocator& allocate,
                              const SparseOptions& options) {
  if (isExtremum(options.op)) {
    refuse("op '", name(options.op), "' has no sparse form; use 'sum' or 'avg'");
  }
  checkReduction(values.dtype, options.op, options.codec);
  SparseAllreduce call{checkedIntegers(indices, "indices").layout(),
                       Layout(values, "values"),
                       1,
                       tableRows,
                       options,
                       allocate};
  if (values.sizes.empty() || values.sizes[0] != call.indices.count) {
    refuse("values has shape ", shapeOf(values.sizes), "; it needs a row for each of the ",
           call.indices.count, " indices");
  }
  if (tableRows < 0) {
    refuse("num_rows cannot be negative, and is ", tableRows);
  }
  Digest digest;
  digest.add(tableRows);
  for (const int64_t size : values.sizes.subspan(1)) {
    digest.add(size);
    call.width *= size;
  }
  call.digest = digest.value();
  return call;
}

CallPlan SparseAllreduce::plan(const Topology& topology) const {
  const DigestedSpec spec{
      Operator::kSparseAllreduce, width, values.dtype, options.op, options.codec, digest};
  // Ranks differ in their sizes, so those cannot decide the route.
  return {signatureOf(spec), fusedRoute(topology, 0), values.bytes(),
          "the sparse allreduce cannot be captured in a CUDA graph, since the size of its result "
          "depends on the indices; call it outside the graph"};
}

void SparseAllreduce::runOnCpu(const CpuCall& on) const {
  runInSteps(on, allocate);
}

}  // namespace car
