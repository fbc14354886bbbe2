#include "plan/kernels.h"

#include <algorithm>

#include "format/codec.h"
#include "format/lossless.h"

namespace car {
namespace {

// A few blocks fill a PCIe link, and more would only blur the turns.
constexpr int kBlocksInTurns = 8;

int usualBlocks(Method method) {
  return method == Method::kPushInTurns ? kBlocksInTurns : kMaxBlocks;
}

}  // namespace

static_assert(std::ranges::all_of(kKernelTable,
                                  [](auto& row) { return &rowOf(row.method) == &row; }),
              "the rows must be in the order of Method");

size_t payloadOf(const AllreduceSpec& spec) {
  return isCoded(spec) ? codeBytes(spec.codec, spec.count) : bytesOf(spec);
}

size_t payloadOf(const AllreduceSpec& spec, Method method) {
  if (!packsFrames(spec) || rowOf(method).form != Form::kStreamed) {
    return payloadOf(spec);
  }
  return divideUp<size_t>(spec.count, LosslessBlock::kElements) *
         ((LosslessBlock::kPackedWords * sizeof(uint32_t)) + sizeof(LosslessBlock::header));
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

double predictedMicroseconds(const Topology& topology, Method method, const AllreduceSpec& spec,
                             bool inPlace) {
  const Link betweenPeers = topology.peersOverPcie ? Link::kPcie : Link::kNvlink;
  const Link link = topology.heapsOnHost ? Link::kHostMemory : betweenPeers;
  const auto bytes = static_cast<double>(payloadOf(spec, method));
  const Path path = rowOf(method).cost({link, topology.worldSize, bytes, inPlace});
  return microsecondsOf(path, link, topology.worldSize);
}

KernelChoice chooseKernel(const Topology& topology, const AllreduceSpec& spec, bool inPlace) {
  const size_t bytes = payloadOf(spec);
  const auto& ranges = topology.tuning.ranges;
  const auto tuned = std::ranges::find_if(ranges, [&](auto& range) { return bytes <= range.upTo; });
  std::optional<std::pair<double, Method>> fastest;
  for (const KernelRow& row : kKernelTable) {
    if ((namesShots(spec) && spec.algorithm != row.algorithm) ||
        (inPlace && row.form == Form::kPushed) || !row.canRun(topology, spec)) {
      continue;
    }
    if (tuned != ranges.end() && tuned->kernel == row.tunedAs) {
      if (isTunable(topology, spec) || row.method == Method::kPushInTurns) {
        return {row.method, true, tuned->blocks.value_or(usualBlocks(row.method))};
      }
      // A tuning is measured without a codec, so all that it says here is not to take turns.
      if (row.form == Form::kStreamed) {
        return {row.method, true};
      }
    }
    if (!topology.isLocal()) {
      const std::pair next(predictedMicroseconds(topology, row.method, spec, inPlace), row.method);
      fastest = std::min(fastest.value_or(next), next);
    }
  }
  const Method method = fastest ? fastest->second : stagedMethod(topology, spec);
  return {method, false, usualBlocks(method)};
}

}  // namespace car
