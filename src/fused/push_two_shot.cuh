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
                             1) void pushTwoShotKernel(const __grid_constant__ Group group,
                                                       const __grid_constant__ FusedTask task,
                                                       const __grid_constant__
                                                       typename Epilogue::Task ending) {
  constexpr uint32_t kShares = 0;
  constexpr uint32_t kResults = kCapacity;
  constexpr uint32_t kSlotVectors = HeapMap::sliceSlotBytes(kCapacity) / kVectorBytes;
  const LocalSpan input(task.input, task.bytes);
  Epilogue epilogue(group, task, ending);
  const Walk start = epilogue.walk(sparedBlocks(group, task.slice));

  awaitEarlierKernels(group, task, ending);
  leaveAdmissionToOthers();
  epilogue.open();
  Step step(group);
  const auto slot = [&](int receiver, uint32_t number, uint32_t place) {
    return inSlots<kCapacity>(group, step, receiver, (number * kSlotVectors) + place);
  };
  sendWithHeaders(step, task.signature, [&] {
    step.stall(Point::kSend);
    for (Walk walk = start; walk.lead < task.slice; walk = walk.after(1)) {
      ForeignVectors<kCapacity, 1> shares(group, task, walk);
      shares.loadInput();
      shares.forEach([&](Vector& value, int owner, uint32_t place, bool exists) {
        storeRelaxedIf(exists && step.ok(), slot(owner, kShares + group.rank, place),
                       neverEmpty(value));
      });
    }
  });

  const uint32_t begin = group.rank * task.slice;
  const uint32_t end = min(begin + task.slice, input.vectors());
  for (Walk walk = start; begin + walk.lead < end; walk = walk.after(1)) {
    const uint32_t place = walk.at(0);
    const bool exists = begin + place < end;
    Placed<1> own{{exists ? begin + place : kNowhere},
                  {exists ? neverEmpty(input.load(begin + place)) : Vector{}}};
    reducePushed<kCapacity>(step, group, end, epilogue, own, [&](int /*k*/, int sender) {
      return slot(group.rank, kShares + sender, place);
    });
    own.value[0] = neverEmpty(own.value[0]);
#pragma unroll
    for (int peer = 0; peer < kCapacity; ++peer) {
      storeRelaxedIf(exists && step.ok() && step.isPeer(peer),
                     slot(peer, kResults + group.rank, place), own.value[0]);
    }
    epilogue.keep(own.index[0], own.value[0]);
  }

  step.stall(Point::kGather);
  for (Walk walk = start; walk.lead < task.slice; walk = walk.after(1)) {
    ForeignVectors<kCapacity, 1> results(group, task, walk);
    results.recallOwn(epilogue);
    receivePushed(step, [&](const auto& body) {
      results.forEach([&](Vector& value, int owner, uint32_t place, bool exists) {
        body(value, {exists, owner, slot(group.rank, kResults + owner, place), {}});
      });
    });
    deliver<kCapacity - 1>(step, epilogue, results.placed());
  }
  epilogue.finish(step);
}

}  // namespace car
