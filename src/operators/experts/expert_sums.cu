// The instances of the fused allreduce whose input is the experts.

#include "algorithms/fused_allreduce.cuh"
#include "operators/experts/expert_source.cuh"

namespace car {

bool fusedExpertSum(const FusedCall& sum, const FlatExperts& experts) {
  return vectorsInRow(experts) % kWarp == 0 &&
         launchFused<CombinedExperts, PlainSums>({sum}, ExpertArgs::of(experts));
}

}  // namespace car
