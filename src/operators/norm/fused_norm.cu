#include <bit>

#include "algorithms/fused_allreduce.cuh"
#include "operators/norm/norm_epilogue.cuh"

namespace car {

NormOutputs NormOutputs::of(const FlatNorm& norm) {
  const size_t count = norm.rows * norm.width;
  const size_t bytes = count * elementBytes(norm.dtype);
  if (norm.codes == nullptr) {
    return {{{norm.sums, bytes}, {norm.normed, bytes}, {}}};
  }
  const size_t scales = norm.staticScale != nullptr ? 1 : count / norm.blockSize;
  return {{{norm.sums, bytes}, {norm.codes, count}, {norm.scales, scales * sizeof(float)}}};
}

bool canFuse(const Group& group, const FlatNorm& norm) {
  const auto lanes = static_cast<int64_t>(kVectorBytes / elementBytes(norm.dtype));
  const bool withinWarp = std::has_single_bit(static_cast<uint64_t>(norm.blockSize)) &&
                          norm.blockSize >= lanes && norm.blockSize <= lanes * kWarp;
  return !group.heapsOnHost && norm.dtype != DType::kFloat64 && norm.rows > 0 &&
         norm.width % lanes == 0 && RowGrid::fits(group, norm.width / lanes) &&
         (norm.blockSize == 0 || norm.blockSize == norm.width || withinWarp);
}

void fusedNorm(const FusedCall& sum, const FlatNorm& norm, const NormOutputs& poisoned) {
  const Group& group = sum.group;
  const KernelRow& row = rowOf(sum.method);
  const auto vectors = static_cast<uint32_t>(norm.width * elementBytes(norm.dtype) / kVectorBytes);
  const auto rows = static_cast<uint32_t>(
      divideUp<int64_t>(norm.rows, row.algorithm == Algorithm::kOneShot ? 1 : group.worldSize));
  const NormArgs args{norm, RowGrid::over(group, rows, vectors), poisoned};
  FusedLaunch call{sum, args.grid.launch(group, row.form == Form::kPulled ? 0 : 1, sum.stream),
                   rows > args.grid.teams * args.grid.depth};
  cutIntoSlices(call.task, group, rows * vectors);
  const bool queued =
      (isPlain(call.task, norm) && launchFused<WholeTensor, PlainNorm>(call, NoArgs{}, args)) ||
      launchFused<WholeTensor, AnyNorm>(call, NoArgs{}, args);
  if (!queued) {
    throw Error("the planner chose a kernel that does not exist for this norm");
  }
}

}  // namespace car
