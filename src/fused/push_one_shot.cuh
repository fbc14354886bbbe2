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
  // Then block 0 is spared, and no thread has a second vector.
  constexpr bool kOnce = Epilogue::kIsPlainSum && kBatch == 1;
  const uint32_t end = LocalSpan(task.input, task.bytes).vectors();
  Epilogue epilogue(group, task, ending);
  Walk walk = epilogue.walk();
  const auto load = [&](const Walk& from) {
    Placed<kBatch> loaded;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      loaded.index[k] = from.at(k);
      loaded.value[k] = loadInputIf<Epilogue>(from.at(k) < end, task, from.at(k));
    }
    return loaded;
  };

  awaitEarlierKernels(group, task, ending);
  if (kOnce && blockIdx.x == 0) {
    onlyCompareHeaders(group, task, epilogue);
    return;
  }
  leaveAdmissionToOthers();
  // Before the step, so that the loads of both overlap.
  Placed<kBatch> next = load(walk);
  epilogue.open();
  Step step(group);
  const auto sendNext = [&] {
    step.stall(Point::kSend);
    const uint32_t slot = group.rank % kSlots * kSlotVectors;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      next.value[k] = neverEmpty(next.value[k]);
#pragma unroll
      for (int turn = 0; turn < kCapacity - 1; ++turn) {
        storeRelaxedIf(step.ok() && hasPeerAt<kCapacity>(group, turn) && next.index[k] < end,
                       inSlots<kCapacity>(group.peerHeaps[turn], step, slot + next.index[k]),
                       next.value[k]);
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
    reducePushed<kCapacity>(step, group, end, epilogue, own, [&](int k, uint32_t sender) {
      return inSlots<kCapacity>(group.ownHeap, step, own.index[k]) +
             (sender % kSlots * kSlotVectors);
    });
    deliver<kBatch>(step, epilogue, own);
    if constexpr (kOnce) {
      break;
    } else if constexpr (kBatch == 1) {
      advance();
    }
  }
  epilogue.finish(step);
}

}  // namespace car
