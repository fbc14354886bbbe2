// Finds out what a group runs on, and which tuning is for that.
#pragma once

#include "link/bootstrap.h"
#include "plan/topology.h"

namespace car {

/// Throws std::invalid_argument if the ranges do not rise, or if one names an unknown kernel.
void checkTuning(const Tuning& tuning);

/// Collective. Sets `topology.hardware` from each rank's `own`, and takes the first of rank 0's
/// `tunings` that is for that hardware.
void adoptTuning(Bootstrap& bootstrap, const std::string& own, const std::vector<Tuning>& tunings,
                 Topology& topology);

}  // namespace car
