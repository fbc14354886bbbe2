// Two-shot by pulling, for large messages: each byte crosses the link twice, whatever the world
// size.
//
// 1. A rank whose input the peers cannot read in place copies their slices to its staging area.
// 2. After the opening barrier, rank r reduces slice r of all inputs, into its output and its
//    result area.
// 3. After the closing barrier, which frees the inputs and publishes the results, each rank copies
//    the peers' result areas to its output.
//
// No third barrier is needed: a result area is next written after an opening barrier, which a peer
// reaches only when it has left this kernel.
#pragma once

#include "fused/pull.cuh"
#include "fused/slices.cuh"

namespace car {

/// A rank reads its own slice where it is, unless that would read beyond the input's end.
inline Offer withOwnSliceInPlace(Offer offer, const Group& group, const FusedTask& task) {
  if (task.bytes % kVectorBytes == 0) {
    offer.seenAt[group.rank] = reinterpret_cast<uintptr_t>(task.input);
  }
  return offer;
}

/// Where a block's threads meet in the epilogue, none would be loading meanwhile. So there the next
/// batch is loaded first, in registers that a smaller batch leaves free.
template <int kCapacity, class Epilogue>
__device__ __forceinline__ void gatherResults(Step& step, const Group& group, const FusedTask& task,
                                              Epilogue& epilogue) {
  constexpr bool kAhead = !Epilogue::kIsLight && kCapacity <= 4;
  constexpr int kTurns = larger(kLoadsInFlight / kCapacity / (kAhead ? 2 : 1), 1);
  using Results = ForeignVectors<kCapacity, kTurns>;
  const auto load = [&](const Walk& walk) {
    Results results(group, task, walk);
    results.forEach([&](Vector& value, int owner, uint32_t place, bool exists) {
      value = loadRelaxedOr(exists, areaOf(group, owner, HeapMap::kResult) + place, {});
    });
    results.recallOwn(epilogue);
    return results.placed();
  };
  Walk walk = epilogue.walk(0);
  for (auto next = load(walk); walk.lead < task.slice;) {
    const auto current = next;
    walk = walk.after(kTurns);
    if constexpr (kAhead) {
      next = load(walk);
    }
    deliver<Results::kForeign>(step, epilogue, current);
    if constexpr (!kAhead) {
      next = load(walk);
    }
  }
}

template <class Epilogue, int kCapacity>
__global__ __launch_bounds__(kMaxThreads, Epilogue::kIsLight ? 2 : 1) void pullTwoShotKernel(
    const __grid_constant__ Group group, const __grid_constant__ FusedTask task,
    const __grid_constant__ Offer offer, const __grid_constant__ typename Epilogue::Task ending) {
  constexpr int kTurns = kLoadsInFlight / kCapacity;
  __shared__ Sources sources;
  const LocalSpan input(task.input, task.bytes);
  const uint32_t begin = group.rank * task.slice;
  const uint32_t end = min(begin + task.slice, input.vectors());
  Epilogue epilogue(group, task, ending);

  awaitEarlierKernels(group, task, offer, ending);
  epilogue.open();
  Step step(group);
  step.stall(Point::kSend);
  if (offer.staged && step.ok()) {
    Vector* staging = areaOf(group, group.rank, HeapMap::kStaging);
    for (Walk walk = epilogue.walk(0); walk.lead < task.slice; walk = walk.after(kTurns)) {
      ForeignVectors<kCapacity, kTurns> shares(group, task, walk);
      shares.loadInput();
      shares.forEach([&](Vector& value, int owner, uint32_t place, bool exists) {
        if (exists) {
          staging[(owner * task.slice) + place] = value;
        }
      });
    }
    if (task.bytes % kVectorBytes != 0) {
      stage(input, staging, begin, end);
    }
  }
  if (openSources(step, group, task.signature, offer, sources)) {
    Vector* own = areaOf(group, group.rank, HeapMap::kResult);
    reduceSources<kCapacity>(sources, group.worldSize, epilogue, begin, end,
                             [&](uint32_t i, Vector result) { own[i - begin] = result; });
    if (closeSources(step)) {
      admitNextKernel();
      step.stall(Point::kGather);
      gatherResults<kCapacity>(step, group, task, epilogue);
    }
  }
  epilogue.finish(step);
}

}  // namespace car
