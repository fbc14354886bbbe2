// Two-shot by pushing, for messages of middle size: two crossings of the link, and no barrier.
//
// 1. Each rank writes slice r of its input to a slot in rank r's heap.
// 2. Rank r polls those, reduces them, and writes the result to another slot in every peer's heap.
// 3. Each rank polls for the peers' results.
#pragma once

#include "fused/push.cuh"
#include "fused/slices.cuh"

namespace car {

template <class Epilogue, int kCapacity>
__global__ __launch_bounds__(kMaxThreads,
                             Epilogue::kIsPlainSum&& kCapacity <= 4
                                 ? 2
                                 : 1) void pushTwoShotKernel(const __grid_constant__ Group group,
                                                             const __grid_constant__ FusedTask task,
                                                             const __grid_constant__
                                                             typename Epilogue::Task ending) {
  // The first slots are for shares, by the sender's rank. The others are for results, by its turn
  // among the receiver's peers.
  constexpr uint32_t kSlotVectors = HeapMap::sliceSlotBytes(kCapacity) / kVectorBytes;
  constexpr uint32_t kResults = kCapacity * kSlotVectors;
  using Foreign = ForeignVectors<kCapacity, 1>;
  Epilogue epilogue(group, task, ending);
  const Walk start = epilogue.walk();
  const auto load = [&](const Walk& walk) {
    return Foreign::of(task, walk, [&](const Spot& spot) {
      return loadInputIf<Epilogue>(spot.exists, task, spot.index);
    });
  };

  awaitEarlierKernels(group, task, ending);
  if (Epilogue::kIsPlainSum && blockIdx.x < task.spared) {
    onlyCompareHeaders(group, task, epilogue);
    return;
  }
  if constexpr (!Epilogue::kIsPlainSum) {
    leaveAdmissionToOthers();
  }
  // Before the step, so that the loads of both overlap.
  Foreign shares = load(start);
  epilogue.open();
  Step step(group);
  sendWithHeaders(step, task.signature, [&] {
    step.stall(Point::kSend);
    const uint32_t slot = group.rank * kSlotVectors;
#pragma unroll 1
    for (Walk walk = start;; shares = load(walk)) {
      shares.forEach(task, walk, [&](Vector& value, const Spot& spot) {
        storeRelaxedIf(spot.exists && step.ok(),
                       inSlots<kCapacity>(group.peerHeaps[spot.turn], step, slot + spot.place),
                       neverEmpty(value));
      });
      if (walk = walk.after(1); walk.lead >= task.longest) {
        break;
      }
    }
  });

#pragma unroll 1
  for (Walk walk = start; walk.lead < task.own.count; walk = walk.after(1)) {
    const uint32_t place = walk.at(0);
    const bool exists = place < task.own.count;
    const uint32_t index = exists ? task.own.begin + place : kNowhere;
    Placed<1> own{{index}, {neverEmpty(loadInputIf<Epilogue>(exists, task, index))}};
    reducePushed<kCapacity>(step, group, kNowhere, epilogue, own, [&](int /*k*/, int sender) {
      return inSlots<kCapacity>(group.ownHeap, step, place) + (sender * kSlotVectors);
    });
    own.value[0] = neverEmpty(own.value[0]);
    // The first peer has this rank as its last.
    const uint32_t last = kResults + ((group.worldSize - 2) * kSlotVectors) + place;
#pragma unroll
    for (int turn = 0; turn < kCapacity - 1; ++turn) {
      storeRelaxedIf(exists && step.ok() && hasPeerAt<kCapacity>(group, turn),
                     inSlots<kCapacity>(group.peerHeaps[turn], step, last) - (turn * kSlotVectors),
                     own.value[0]);
    }
    epilogue.keep(index, own.value[0]);
  }

  step.stall(Point::kGather);
#pragma unroll 1
  for (Walk walk = start; walk.lead < task.longest; walk = walk.after(1)) {
    Foreign results = Foreign::of(task, walk, [](const Spot& /*spot*/) { return Vector{}; });
    results.recallOwn(task, walk, epilogue);
    receivePushed(step, [&](const auto& body) {
      results.forEach(task, walk, [&](Vector& value, const Spot& spot) {
        Vector* first = inSlots<kCapacity>(group.ownHeap, step, kResults + spot.place);
        body(value, {spot.exists, group.peerAt(spot.turn), first + (spot.turn * kSlotVectors), {}});
      });
    });
    deliver<Foreign::kCount>(step, epilogue, results.placed);
  }
  epilogue.finish(step);
}

}  // namespace car
