#include "plan/kernels.h"

#include <algorithm>
#include <array>

#include "plan/costs.h"

namespace car {
namespace {

constexpr std::array kKernels{Kernel::kPushOneShot, Kernel::kPushTwoShot, Kernel::kPullOneShot,
                              Kernel::kPullTwoShot};

bool canTake(const Topology& topology, Kernel kernel, const AllreduceSpec& spec, bool mayPush) {
  if (namesShots(spec) && spec.algorithm != algorithmOf(kernel)) {
    return false;
  }
  if (kernel == Kernel::kPullOneShot || kernel == Kernel::kPullTwoShot) {
    return true;
  }
  // Pushing needs a bit pattern for "not yet", and integers have none to spare.
  if (!mayPush || topology.device == DeviceType::kCpu || !isFloating(spec.dtype)) {
    return false;
  }
  if (kernel == Kernel::kPushOneShot) {
    return bytesOf(spec) <= pushLimit(topology.worldSize);
  }
  const size_t limit = twoShotPushLimit(topology.worldSize);
  return !topology.heapsOnHost && limit > 0 && bytesOf(spec) <= limit;
}

}  // namespace

Algorithm algorithmOf(Kernel kernel) {
  return kernel == Kernel::kPushOneShot || kernel == Kernel::kPullOneShot ? Algorithm::kOneShot
                                                                          : Algorithm::kTwoShot;
}

double predictedMicroseconds(const Topology& topology, Kernel kernel, size_t bytes, bool isLent) {
  const Link betweenPeers = topology.peersOverPcie ? Link::kPcie : Link::kNvlink;
  const Link link = topology.heapsOnHost ? Link::kHostMemory : betweenPeers;
  return microsecondsOf(pathOf(kernel, link, topology.worldSize, bytes, isLent), link,
                        topology.worldSize);
}

KernelChoice chooseKernel(const Topology& topology, const AllreduceSpec& spec, bool mayPush) {
  const size_t bytes = bytesOf(spec);
  const auto& ranges = topology.tuning.ranges;
  const auto tuned = std::ranges::find_if(ranges, [&](auto& range) { return bytes <= range.upTo; });
  if (tuned != ranges.end() && canTake(topology, tuned->kernel, spec, mayPush)) {
    return {tuned->kernel, true};
  }
  if (topology.device == DeviceType::kCpu) {
    const bool sliced = stagedMethod(topology, spec) == Method::kStagedTwoShot;
    return {sliced ? Kernel::kPullTwoShot : Kernel::kPullOneShot, false};
  }
  const auto cost = [&](Kernel kernel) {
    return std::pair(!canTake(topology, kernel, spec, mayPush),
                     predictedMicroseconds(topology, kernel, bytes, !mayPush));
  };
  return {*std::ranges::min_element(kKernels, {}, cost), false};
}

}  // namespace car
