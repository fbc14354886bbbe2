// The table of the allreduce's kernels: when each can run, and what it costs. The planner chooses
// among its rows, and algorithms/fused_allreduce.cuh derives their launches and preloads from it.
#pragma once

#include <array>

#include "plan/costs.h"
#include "plan/signature.h"
#include "plan/topology.h"

namespace car {

/// A Method names a row of the table. The public Kernel and Algorithm are two of its columns.
enum class Method : uint8_t {
  kPushOneShot,
  kPushTwoShot,
  kPullOneShot,
  kPullTwoShot,
  kStreamedTwoShot,
  kPushInTurns,
  kStagedOneShot,
  kStagedTwoShot,
  kNcclAllreduce,
};

/// A staged method is local steps around exchanges. The others are one fused kernel over the heaps.
/// Only a pull reads the peers' inputs where they are, if it can reach them. A streamed method
/// moves frames, and so can encode them.
enum class Form : uint8_t { kStaged, kPushed, kPulled, kStreamed };

struct KernelRow {
  Method method;
  Algorithm algorithm;
  /// Tuning files and `explain` know the method by this name.
  std::optional<Kernel> tunedAs;
  Form form;
  /// An epilogue that works on whole rows takes this method instead, if there is one.
  std::optional<Method> forRows;
  /// Whether the method can take a call on the custom route.
  bool (*canRun)(const Topology&, const AllreduceSpec&);
  Path (*cost)(const Transfer&);
};

inline bool isCoded(const AllreduceSpec& spec) {
  return spec.codec != Codec::kNone;
}

/// Whether a streamed method would pack the call's frames without loss.
inline bool packsFrames(const AllreduceSpec& spec) {
  return spec.isLossless && spec.dtype == DType::kBFloat16;
}

/// With a codec, a streamed method's sums of float64 would not fit in the registers.
inline bool canStream(const Topology& topology, const AllreduceSpec& spec) {
  return !topology.isLocal() && (!isCoded(spec) || spec.dtype != DType::kFloat64);
}

/// Where this holds, the streamed two-shot takes the place of the pulled one.
inline bool mustStream(const Topology& topology, const AllreduceSpec& spec) {
  return isCoded(spec) || topology.heapsOnHost || (packsFrames(spec) && topology.peersOverPcie);
}

inline bool canPull(const Topology& topology, const AllreduceSpec& spec) {
  return !topology.isLocal() && !isCoded(spec);
}

/// Pushing needs a bit pattern for "not yet", and integers have none to spare.
inline bool canPush(const Topology& topology, const AllreduceSpec& spec, size_t limit) {
  return canPull(topology, spec) && isFloating(spec.dtype) && limit > 0 && bytesOf(spec) <= limit;
}

inline constexpr std::array kKernelTable{
    KernelRow{Method::kPushOneShot, Algorithm::kOneShot, Kernel::kPushOneShot, Form::kPushed,
              Method::kPushOneShot,
              [](const Topology& group, const AllreduceSpec& spec) {
                return canPush(group, spec, pushLimit(group.worldSize));
              },
              pushedOnce},
    KernelRow{Method::kPushTwoShot, Algorithm::kTwoShot, Kernel::kPushTwoShot, Form::kPushed,
              Method::kPushTwoShot,
              [](const Topology& group, const AllreduceSpec& spec) {
                return !group.heapsOnHost &&
                       canPush(group, spec, twoShotPushLimit(group.worldSize));
              },
              pushedTwice},
    KernelRow{Method::kPullOneShot, Algorithm::kOneShot, Kernel::kPullOneShot, Form::kPulled,
              Method::kPullTwoShot, canPull, pulledOnce},
    KernelRow{Method::kPullTwoShot, Algorithm::kTwoShot, Kernel::kPullTwoShot, Form::kPulled,
              Method::kPullTwoShot,
              [](const Topology& group, const AllreduceSpec& spec) {
                return canPull(group, spec) && !mustStream(group, spec);
              },
              pulledTwice},
    KernelRow{Method::kStreamedTwoShot,
              Algorithm::kTwoShot,
              Kernel::kPullTwoShot,
              Form::kStreamed,
              {},
              [](const Topology& group, const AllreduceSpec& spec) {
                return canStream(group, spec) && mustStream(group, spec);
              },
              pulledTwice},
    KernelRow{Method::kPushInTurns,
              Algorithm::kTwoShot,
              Kernel::kPushInTurns,
              Form::kStreamed,
              {},
              [](const Topology& group, const AllreduceSpec& spec) {
                return canStream(group, spec) && group.worldSize > 2 && !group.heapsOnHost;
              },
              pushedInTurns},
    KernelRow{Method::kStagedOneShot,
              Algorithm::kOneShot,
              Kernel::kPullOneShot,
              Form::kStaged,
              {},
              [](const Topology& group, const AllreduceSpec& spec) {
                return group.isLocal() || (isCoded(spec) && spec.algorithm == Algorithm::kOneShot);
              },
              pulledOnce},
    KernelRow{Method::kStagedTwoShot,
              Algorithm::kTwoShot,
              Kernel::kPullTwoShot,
              Form::kStaged,
              {},
              [](const Topology& group, const AllreduceSpec& spec) {
                return group.isLocal() || (isCoded(spec) && spec.dtype == DType::kFloat64);
              },
              pulledTwice},
    // Only the NCCL route takes this row, and it asks for no cost.
    KernelRow{Method::kNcclAllreduce,
              Algorithm::kNccl,
              std::nullopt,
              Form::kStaged,
              {},
              [](const Topology& /*group*/, const AllreduceSpec& /*spec*/) { return false; },
              nullptr},
};

constexpr const KernelRow& rowOf(Method method) {
  return kKernelTable.at(static_cast<size_t>(method));
}

inline bool namesShots(const AllreduceSpec& spec) {
  return spec.algorithm == Algorithm::kOneShot || spec.algorithm == Algorithm::kTwoShot;
}

/// Whether tunings apply to a call, and `explain` names its kernel.
inline bool isTunable(const Topology& topology, const AllreduceSpec& spec) {
  return topology.worldSize > 1 && !isCoded(spec);
}

struct KernelChoice {
  Method method;
  /// A method that no tuning has chosen is predicted to be the fastest.
  bool isTuned;
  /// The kernel takes at most this many blocks, if the group allows as many.
  int blocks = kMaxBlocks;
};

/// Chooses the custom route's kernel. With `inPlace`, peers can read the input, so none pushes it.
KernelChoice chooseKernel(const Topology& topology, const AllreduceSpec& spec,
                          bool inPlace = false);

Method stagedMethod(const Topology& topology, const AllreduceSpec& spec);

/// Returns the size of a message after any codec.
size_t payloadOf(const AllreduceSpec& spec);

/// Returns that size as `method` sends it. Only a streamed method takes the lossless codec's hint.
size_t payloadOf(const AllreduceSpec& spec, Method method);

double predictedMicroseconds(const Topology& topology, Method method, const AllreduceSpec& spec,
                             bool inPlace = false);

}  // namespace car
