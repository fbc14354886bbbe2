#include <bit>

#include "operators/norm/norm_launch.cuh"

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

bool FlatNorm::hasBlocksWithinWarps() const {
  const auto lanes = static_cast<int64_t>(kVectorBytes / elementBytes(dtype));
  return blockSize == 0 || blockSize == width ||
         (std::has_single_bit(static_cast<uint64_t>(blockSize)) && blockSize >= lanes &&
          blockSize <= lanes * kWarp);
}

bool canFuse(const Group& group, const FlatNorm& norm) {
  const auto lanes = static_cast<int64_t>(kVectorBytes / elementBytes(norm.dtype));
  return !group.heapsOnHost && norm.dtype != DType::kFloat64 && norm.rows > 0 &&
         norm.width % lanes == 0 && RowGrid::fits(group, norm.width / lanes) &&
         norm.hasBlocksWithinWarps();
}

RowCover coverOf(const Group& group, const FlatNorm& norm, Method method) {
  if (clustersFor(group, norm, method)) {
    return RowCover::kClusters;
  }
  const int64_t rows = rowsOfRank(group, norm, method);
  const RowGrid grid = RowGrid::over(group, std::min<int64_t>(rows, INT32_MAX), vectorsInRow(norm));
  return grid.blocks == 1 && rows <= int64_t{grid.teams} * grid.depth ? RowCover::kOnePass
                                                                      : RowCover::kLong;
}

bool callsRoll(const Group& group, const FlatNorm& norm) {
  const auto grid = ClusterGrid::over(group, norm.rows, vectorsInRow(norm));
  return grid && grid->rollCallThreads(group) > 0;
}

void fusedNorm(const FusedCall& sum, const FlatNorm& norm, const NormOutputs& poisoned) {
  const auto argsFor = [&]<class Grid>(const Grid& grid) {
    return NormArgs<Grid>{grid, norm, poisoned};
  };
  requireQueued(
      (isPlain(sum.task, norm) && launchPlainNorm<WholeTensor>(sum, norm, NoArgs{}, poisoned)) ||
      launchNorm<WholeTensor, ShortNorm, AnyNorm>(sum, norm, NoArgs{}, argsFor));
}

}  // namespace car
