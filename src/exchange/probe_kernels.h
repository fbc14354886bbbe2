// The test of new heaps, in which every rank pushes to and pulls from every peer as the kernels do.
// No kernel of it waits for a peer, so a link that loses data cannot hang it.
#pragma once

#include "car/types.h"
#include "device/workspace.h"

namespace car {

/// Each mask has a bit for each peer whose data was wrong.
struct ProbeFaults {
  uint32_t pushes;
  uint32_t pulls;
};

/// Pushes a pattern to each peer's staging area, and leaves another in this rank's result area.
void writeProbes(const Group& group, int round, Stream stream);

/// Compares what the peers have pushed, and pulls what they have left. All must have written first.
void verifyProbes(const Group& group, int round, ProbeFaults* faults, Stream stream);

}  // namespace car
