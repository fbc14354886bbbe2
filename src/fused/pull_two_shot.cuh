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

template <int kCapacity, class Epilogue>
__device__ __forceinline__ void stageShares(const Group& group, const FusedTask& task,
                                            const Epilogue& epilogue) {
  constexpr int kPlaces = kLoadsInFlight / kCapacity;
  Vector* staging = areaIn(group.ownHeap, HeapMap::kStaging);
#pragma unroll 1
  for (Walk walk = epilogue.walk(); walk.lead < task.longest; walk = walk.after(kPlaces)) {
    auto shares = ForeignVectors<kCapacity, kPlaces>::of(task, walk, [&](const Spot& spot) {
      const auto* input = reinterpret_cast<const Vector*>(task.input);
      return Epilogue::kIsWhole ? loadOnceIf(spot.exists, input + spot.index)
                                : loadInputIf<Epilogue>(spot.exists, task, spot.index);
    });
    shares.forEach(task, walk, [&](Vector& value, const Spot& spot) {
      storeNowIf(spot.exists, staging + spot.index, value);
    });
  }
  if (!Epilogue::kIsWhole && task.bytes % kVectorBytes != 0) {
    stageSpan({task.input, task.bytes}, staging, task.own.begin, task.own.begin + task.own.count);
  }
}

/// Where a block's threads meet in the epilogue, none would be loading meanwhile. So there the next
/// batch is loaded first, in registers that a smaller batch leaves free.
template <int kCapacity, class Epilogue>
__device__ __forceinline__ void gatherResults(Step& step, const Group& group, const FusedTask& task,
                                              Epilogue& epilogue) {
  constexpr bool kAhead = !Epilogue::kIsLight && kCapacity <= 4;
  constexpr int kPlaces = larger(kLoadsInFlight / kCapacity / (kAhead ? 2 : 1), 1);
  using Results = ForeignVectors<kCapacity, kPlaces>;
  const auto load = [&](const Walk& walk) {
    Results results = Results::of(task, walk, [&](const Spot& spot) {
      const Vector* area = areaIn(group.peerHeaps[spot.turn], HeapMap::kResult);
      return loadRelaxedOr(spot.exists, area + spot.place, {});
    });
    results.recallOwn(task, walk, epilogue);
    return results;
  };
  Walk walk = epilogue.walk();
  if constexpr (kAhead) {
    for (auto next = load(walk); walk.lead < task.longest;) {
      const auto current = next.placed;
      walk = walk.after(kPlaces);
      next = load(walk);
      deliver<Results::kCount>(step, epilogue, current);
    }
  } else {
#pragma unroll 1
    for (; walk.lead < task.longest; walk = walk.after(kPlaces)) {
      deliver<Results::kCount>(step, epilogue, load(walk).placed);
    }
  }
}

template <class Epilogue, int kCapacity>
__global__ __launch_bounds__(kMaxThreads, Epilogue::kIsLight ? 2 : 1) void pullTwoShotKernel(
    const __grid_constant__ Group group, const __grid_constant__ FusedTask task,
    const __grid_constant__ Offer offer, const __grid_constant__ typename Epilogue::Task ending) {
  __shared__ Sources sources;
  Epilogue epilogue(group, task, ending);

  awaitEarlierKernels(group, task, offer, ending);
  epilogue.open();
  Step step(group);
  step.stall(Point::kSend);
  if (offer.staged && step.ok()) {
    stageShares<kCapacity>(group, task, epilogue);
  }
  if (openSources(step, group, task.signature, offer, sources)) {
    // With fewer ranks, a kernel that starts now delays the closing barrier by more than it gains.
    if constexpr (kCapacity == kMaxPeers) {
      admitNextKernel();
    }
    Vector* results = areaIn(group.ownHeap, HeapMap::kResult);
    reduceSources<kCapacity, Readers::kOne>(
        sources, group, epilogue, task.own,
        [&](uint32_t place, Vector result) { results[place] = result; });
    closeSources(step, [&] {
      admitNextKernel();
      step.stall(Point::kGather);
      gatherResults<kCapacity>(step, group, task, epilogue);
    });
  }
  epilogue.finish(step);
}

}  // namespace car
