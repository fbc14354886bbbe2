// One-shot by pushing, for small messages: one crossing of the link, and no barrier.
//
// 1. Each thread writes its vectors of the input to this rank's slot in every peer's heap.
// 2. It polls its own heap's slots until the peers' vectors are there, and reduces them.
#pragma once

#include "fused/push.cuh"

namespace car {

/// With two, the next kernel has room to start early.
template <class Epilogue, int kCapacity, int kBatch>
constexpr int kResidentBlocks = kBatch == 1 && (Epilogue::kIsLight || kCapacity <= 4) ? 2 : 1;

template <class Epilogue, int kCapacity, int kBatch>
__global__
__launch_bounds__(kMaxThreads, kResidentBlocks<Epilogue, kCapacity, kBatch>) void pushOneShotKernel(
    const __grid_constant__ Group group, const __grid_constant__ FusedTask task,
    const __grid_constant__ typename Epilogue::Task ending) {
  constexpr uint32_t kSlotVectors = pushLimit(kCapacity) / kVectorBytes;
  constexpr uint32_t kSlots = HeapMap::slots(kCapacity);
  static_assert(kSlots * pushLimit(kCapacity) <= HeapMap::slotSetBytes(kCapacity));
  const LocalSpan input(task.input, task.bytes);
  const uint32_t end = input.vectors();
  Epilogue epilogue(group, task, ending);
  Walk walk = epilogue.walk(sparedBlocks(group, end));
  const auto load = [&](const Walk& from) {
    Placed<kBatch> loaded;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      loaded.index[k] = from.at(k);
      loaded.value[k] = from.at(k) < end ? input.load(from.at(k)) : Vector{};
    }
    return loaded;
  };

  awaitEarlierKernels(group, task, ending);
  leaveAdmissionToOthers();
  // Before the step, so that the loads of both overlap.
  Placed<kBatch> next = load(walk);
  epilogue.open();
  Step step(group);
  const auto slot = [&](uint32_t index, int receiver, uint32_t sender) {
    return inSlots<kCapacity>(group, step, receiver, index) + (sender % kSlots * kSlotVectors);
  };
  const auto sendNext = [&] {
    step.stall(Point::kSend);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      next.value[k] = neverEmpty(next.value[k]);
#pragma unroll
      for (int peer = 0; peer < kCapacity; ++peer) {
        storeRelaxedIf(step.ok() && step.isPeer(peer) && next.index[k] < end,
                       slot(next.index[k], peer, group.rank), next.value[k]);
      }
    }
  };
  const auto advance = [&] {
    walk = walk.after(kBatch);
    if (walk.lead < end) {
      next = load(walk);
      sendNext();
    }
  };
  sendWithHeaders(step, task.signature, sendNext);
  while (walk.lead < end) {
    Placed<kBatch> own = next;
    // A long message stays a batch ahead, so that only its first waits for a crossing.
    if constexpr (kBatch > 1) {
      advance();
    }
    reducePushed<kCapacity>(step, group, end, epilogue, own, [&](int k, int sender) {
      return slot(own.index[k], group.rank, sender);
    });
    deliver<kBatch>(step, epilogue, own);
    if constexpr (kBatch == 1) {
      advance();
    }
  }
  epilogue.finish(step);
}

}  // namespace car
