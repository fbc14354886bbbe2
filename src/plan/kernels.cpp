#include "plan/kernels.h"

#include <algorithm>

#include "format/codec.h"

namespace car {

static_assert(std::ranges::all_of(kKernelTable,
                                  [](auto& row) { return &rowOf(row.method) == &row; }),
              "the rows must be in the order of Method");

size_t payloadOf(const AllreduceSpec& spec) {
  return isCoded(spec) ? codeBytes(spec.codec, spec.count) : bytesOf(spec);
}

Method stagedMethod(const Topology& topology, const AllreduceSpec& spec) {
  const bool onCpu = topology.device == DeviceType::kCpu;
  // These sizes are vLLM's crossovers on NVLink. Two GPUs send no fewer bytes in two shots.
  const size_t onGpus = topology.worldSize <= 4 ? 512 * kKiB : 256 * kKiB;
  const bool pays =
      topology.worldSize > (onCpu ? 1 : 2) && payloadOf(spec) >= (onCpu ? 32 * kKiB : onGpus);
  const bool twoShot = namesShots(spec) ? spec.algorithm == Algorithm::kTwoShot : pays;
  return twoShot ? Method::kStagedTwoShot : Method::kStagedOneShot;
}

double predictedMicroseconds(const Topology& topology, Method method, size_t bytes, bool inPlace) {
  const Link betweenPeers = topology.peersOverPcie ? Link::kPcie : Link::kNvlink;
  const Link link = topology.heapsOnHost ? Link::kHostMemory : betweenPeers;
  const Path path =
      rowOf(method).cost({link, topology.worldSize, static_cast<double>(bytes), inPlace});
  return microsecondsOf(path, link, topology.worldSize);
}

KernelChoice chooseKernel(const Topology& topology, const AllreduceSpec& spec, bool inPlace) {
  const size_t bytes = bytesOf(spec);
  const auto& ranges = topology.tuning.ranges;
  const auto tuned = std::ranges::find_if(ranges, [&](auto& range) { return bytes <= range.upTo; });
  std::optional<std::pair<double, Method>> fastest;
  for (const KernelRow& row : kKernelTable) {
    if ((namesShots(spec) && spec.algorithm != row.algorithm) ||
        (inPlace && row.form == Form::kPushed) || !row.canRun(topology, spec)) {
      continue;
    }
    if (tuned != ranges.end() && tuned->kernel == row.tunedAs && isTunable(topology, spec)) {
      return {row.method, true};
    }
    if (!topology.isLocal()) {
      const std::pair next(predictedMicroseconds(topology, row.method, bytes, inPlace), row.method);
      fastest = std::min(fastest.value_or(next), next);
    }
  }
  return {fastest ? fastest->second : stagedMethod(topology, spec), false};
}

}  // namespace car
