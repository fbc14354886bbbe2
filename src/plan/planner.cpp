#include "plan/planner.h"

#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

#include "format/text.h"

namespace car {
namespace {

constexpr size_t kNever = std::numeric_limits<size_t>::max();

// NCCL's max and min drop NaN, and do not order the zeros.
bool ncclLosesNaN(const AllreduceSpec& spec) {
  return isFloating(spec.dtype) && (spec.op == ReduceOp::kMax || spec.op == ReduceOp::kMin);
}

bool ncclMayReduce(const Topology& topology, const AllreduceSpec& spec) {
  return !topology.deterministic && !namesShots(spec) && !isCoded(spec) && !ncclLosesNaN(spec);
}

// To only carry the data, NCCL would connect every channel to every peer, which takes about 3 GB of
// each of 8 H100s (NVIDIA/nccl#1685). Over PCIe, such traffic can collapse a host bridge.
bool staysOnOurKernels(const Topology& topology, const AllreduceSpec& spec) {
  return !topology.maxBytes && !topology.heapsOnHost && !ncclMayReduce(topology, spec);
}

size_t maxBytesOf(const Topology& topology) {
  return topology.maxBytes.value_or(topology.tuning.maxBytes.value_or(defaultMaxBytes(topology)));
}

bool hasNccl(const Topology& topology) {
  return topology.device == DeviceType::kCuda && topology.whyNoNccl.empty();
}

Route routeBySize(const Topology& topology, size_t bytes, size_t limit) {
  if (topology.isLocal() || !hasNccl(topology)) {
    return Route::kCustom;
  }
  return !topology.hasHeaps() || bytes > limit ? Route::kNccl : Route::kCustom;
}

Route routeOf(const Topology& topology, const AllreduceSpec& spec) {
  if (spec.algorithm == Algorithm::kNccl) {
    // One GPU alone has nothing to send, so a program that names NCCL still runs there.
    if (topology.device == DeviceType::kCuda && topology.worldSize == 1) {
      return Route::kCustom;
    }
    if (!hasNccl(topology)) {
      throw std::invalid_argument(concat(
          "algorithm 'nccl' is not available: ",
          topology.device == DeviceType::kCpu ? "this is a CPU communicator" : topology.whyNoNccl,
          "; use algorithm='auto'"));
    }
    return Route::kNccl;
  }
  if (topology.isLocal() || !hasNccl(topology)) {
    return Route::kCustom;
  }
  if (topology.ranksOnHost > 0 && isCoded(spec) && spec.algorithm == Algorithm::kAuto) {
    return Route::kHierarchical;
  }
  const bool large = spec.algorithm == Algorithm::kAuto && bytesOf(spec) > maxBytesOf(topology) &&
                     !staysOnOurKernels(topology, spec);
  return large || !topology.hasHeaps() ? Route::kNccl : Route::kCustom;
}

uint64_t wireBytesOf(const Topology& topology, const AllreduceSpec& spec, Method method) {
  const uint64_t toAllPeers = payloadOf(spec, method) * (topology.worldSize - 1);
  return rowOf(method).algorithm == Algorithm::kOneShot ? toAllPeers
                                                        : 2 * toAllPeers / topology.worldSize;
}

std::string whyRoute(const Topology& topology, const AllreduceSpec& spec, Route route) {
  if (topology.worldSize == 1) {
    return "the group has one rank";
  }
  if (topology.device == DeviceType::kCpu) {
    return "CPU ranks exchange through shared memory";
  }
  if (topology.heapsOnHost && route == Route::kCustom) {
    return "the GPUs exchange through host memory: " + topology.whyNoPeerMemory;
  }
  if (!topology.hasHeaps()) {
    return "there is no peer memory: " + topology.whyNoPeerMemory;
  }
  if (spec.algorithm != Algorithm::kAuto) {
    return concat("algorithm '", name(spec.algorithm), "' was asked for");
  }
  const bool large = bytesOf(spec) > maxBytesOf(topology);
  const std::string whyNotNccl = hasNccl(topology)
                                     ? ", but NCCL could only carry the data"
                                     : ", but there is no NCCL: " + topology.whyNoNccl;
  return concat(bytesOf(spec), " bytes is ", large ? "above" : "within", " max_bytes (",
                maxBytesOf(topology), ")", large && route == Route::kCustom ? whyNotNccl : "");
}

std::string whyMethod(const Topology& topology, const AllreduceSpec& spec, Schedule chosen) {
  if (chosen.method == Method::kNcclAllreduce) {
    return concat("NCCL reduces, in an order of its own",
                  usesNcclWindow(topology, spec) ? ", in a symmetric window" : "");
  }
  if (isCoded(spec)) {
    const bool fused = rowOf(chosen.method).form == Form::kStreamed;
    return concat(name(spec.codec), " codes are ",
                  chosen.route == Route::kNccl ? "carried by NCCL, and " : "",
                  "made and reduced in ", fused ? "one fused kernel" : "separate steps",
                  chosen.method == Method::kPushInTurns ? ", with one peer at a time" : "");
  }
  if (chosen.route == Route::kNccl) {
    if (ncclLosesNaN(spec)) {
      return "NCCL only carries the data, since its own max and min lose NaN";
    }
    return concat("NCCL only carries the data, which is reduced in rank order",
                  topology.deterministic ? " (deterministic)" : "");
  }
  if (const auto kernel = rowOf(chosen.method).tunedAs; kernel && isTunable(topology, spec)) {
    if (chooseKernel(topology, spec).isTuned) {
      return concat("the tuning has ", name(*kernel), " for this size");
    }
    if (topology.device == DeviceType::kCuda) {
      return concat(name(*kernel), " is predicted to be fastest, at ",
                    std::lround(predictedMicroseconds(topology, chosen.method, spec)), " us");
    }
  }
  return rowOf(chosen.method).algorithm == Algorithm::kTwoShot
             ? "each rank reduces one slice"
             : "each rank reduces the whole message";
}

const char* howLossless(const AllreduceSpec& spec, Method method) {
  if (!spec.isLossless) {
    return "";
  }
  return packsFrames(spec) && rowOf(method).form == Form::kStreamed
             ? "; the data is packed without loss"
             : "; the lossless codec is ignored";
}

}  // namespace

size_t defaultMaxBytes(const Topology& topology) {
  // Without peer memory, NCCL also goes through host memory, and its ring sends more over the link.
  if (topology.heapsOnHost) {
    return kNever;
  }
  constexpr int kHopper = 9;
  if (!topology.hasNvlinkHeaps() || topology.generation < kHopper) {
    return 8 * kMiB;
  }
  // These are the sizes up to which vLLM and SGLang keep their own kernels (docs/machines.md).
  if (topology.worldSize <= 2) {
    return (topology.generation > kHopper ? 128 : 64) * kMiB;
  }
  if (topology.worldSize <= 4) {
    return 32 * kMiB;
  }
  return (topology.worldSize < kMaxPeers ? 12 : 16) * kMiB;
}

Schedule customSchedule(const Topology& topology, const AllreduceSpec& spec, bool inPlace) {
  const KernelChoice choice = chooseKernel(topology, spec, inPlace);
  return {Route::kCustom, choice.method, choice.blocks};
}

// NCCL has symmetric kernels only for such sums, and other calls would pay for the copies in vain.
bool usesNcclWindow(const Topology& topology, const AllreduceSpec& spec) {
  return topology.hasNcclWindow && spec.op == ReduceOp::kSum && isFloating(spec.dtype) &&
         spec.dtype != DType::kFloat64;
}

Schedule schedule(const Topology& topology, const AllreduceSpec& spec) {
  const Route route = routeOf(topology, spec);
  if (route == Route::kCustom) {
    return customSchedule(topology, spec);
  }
  if (route == Route::kHierarchical) {
    return {route, Method::kStagedTwoShot};
  }
  if (ncclMayReduce(topology, spec)) {
    return {route, Method::kNcclAllreduce};
  }
  return {route, stagedMethod(topology, spec)};
}

Topology betweenHosts(const Topology& topology) {
  Topology between = topology;
  between.worldSize /= std::exchange(between.ranksOnHost, 0);
  return between;
}

Route fusedRoute(const Topology& topology, size_t bytes) {
  return routeBySize(topology, bytes, topology.maxBytes.value_or(kNever));
}

Route moveRoute(const Topology& topology, size_t bytes) {
  return routeBySize(topology, bytes, maxBytesOf(topology));
}

size_t rowsPushedUpTo(const Topology& topology) {
  // On the host, polling and emptying the slots cross the link too.
  constexpr size_t kToAllOverHost = 64 * kKiB;
  return topology.heapsOnHost ? kToAllOverHost / (topology.worldSize - 1)
                              : slotSetBytes(topology.worldSize);
}

Plan explain(const Topology& topology, const AllreduceSpec& spec) {
  const Schedule chosen = schedule(topology, spec);
  if (chosen.route == Route::kHierarchical) {
    const int64_t parts = topology.ranksOnHost;
    AllreduceSpec part = spec;
    part.count = divideUp(spec.count, parts);
    const Topology between = betweenHosts(topology);
    return {
        .route = chosen.route,
        .algorithm = Algorithm::kTwoShot,
        .wireBytes = (2 * bytesOf(spec) * (parts - 1) / parts) +
                     wireBytesOf(between, part, stagedMethod(between, part)),
        .reason = concat("each of ", between.worldSize, " hosts sums over its ", parts,
                         " ranks, and NCCL carries ", name(spec.codec), " codes of those sums")};
  }
  const bool hasKernel = chosen.route == Route::kCustom && isTunable(topology, spec);
  return {.route = chosen.route,
          .algorithm = rowOf(chosen.method).algorithm,
          .wireBytes = wireBytesOf(topology, spec, chosen.method),
          .reason = concat(whyRoute(topology, spec, chosen.route), "; ",
                           whyMethod(topology, spec, chosen), howLossless(spec, chosen.method)),
          .kernel = hasKernel ? rowOf(chosen.method).tunedAs : std::nullopt};
}

}  // namespace car
