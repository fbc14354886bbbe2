// Which kernel an allreduce without a codec takes on the custom route.
#pragma once

#include "plan/planner.h"

namespace car {

inline bool namesShots(const AllreduceSpec& spec) {
  return spec.algorithm == Algorithm::kOneShot || spec.algorithm == Algorithm::kTwoShot;
}

struct KernelChoice {
  Kernel kernel;
  /// Otherwise it is predicted to be the fastest.
  bool isTuned;
};

/// Without `mayPush`, the input is taken to be where the peers can read it.
KernelChoice chooseKernel(const Topology& topology, const AllreduceSpec& spec, bool mayPush = true);

Algorithm algorithmOf(Kernel kernel);

double predictedMicroseconds(const Topology& topology, Kernel kernel, size_t bytes,
                             bool isLent = false);

}  // namespace car
