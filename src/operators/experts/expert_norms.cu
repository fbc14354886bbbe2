// The instances of the fused norm whose input is the experts.

#include "operators/experts/expert_source.cuh"
#include "operators/norm/norm_launch.cuh"

namespace car {

bool fusedExpertNorm(const FusedCall& sum, const FlatExperts& experts, const FlatNorm& norm) {
  const auto grid = ClusterGrid::over(sum.group, norm.rows, vectorsInRow(norm));
  return grid && pushInClusters<CombinedExperts, ShortPlainNorm>(sum, norm, ExpertArgs::of(experts),
                                                                 ShortPlainArgs{*grid, norm});
}

}  // namespace car
