#include "plan/fusion.h"

namespace car {

// The rule was fitted under MPS. Both forms give the same bits.
//
// Fusing saves a launch, and a pass over the sums. But it leaves the norm to the allreduce's few
// blocks, which stop loading while they add up a row. The more ranks there are, the more rows each
// thread of a two-shot has at once, and the less that costs.
bool fusingPays(const Topology& topology, const FusibleNorm& norm) {
  // The second kernel takes the whole GPU, which a limit on the blocks is meant to prevent.
  if (norm.cover == RowCover::kClusters || topology.maxBlocks ||
      (!norm.holdsRows && norm.bytes < kMiB)) {
    return true;
  }
  if (topology.worldSize <= 2) {
    return norm.cover == RowCover::kOnePass;
  }
  if (topology.worldSize <= 4) {
    return rowOf(norm.method).form == Form::kPushed;
  }
  return norm.method != Method::kPushTwoShot || (!norm.quantizes && norm.bytes >= 512 * kKiB);
}

}  // namespace car
