// One-shot by pushing, for small messages. It crosses the link once, and has no barrier.
//
// 1. Each thread writes its vectors of the input to this rank's slot in every peer's heap.
// 2. It polls its own heap's slots until the peers' vectors are there, and reduces them.
#pragma once

#include "algorithms/push.cuh"
#include "device/roll_call.cuh"

namespace car {

/// Returns the first vector of the slot that `sender` writes to.
template <int kCapacity>
__device__ uint32_t oneShotSlotOf(uint32_t sender) {
  constexpr uint32_t kSlots = HeapMap::slots(kCapacity);
  constexpr uint32_t kSlotVectors = pushLimit(kCapacity) / kVectorBytes;
  static_assert(kSlots * pushLimit(kCapacity) <= slotSetBytes(kCapacity));
  return sender % kSlots * kSlotVectors;
}

/// The value of a PhasedSource is there only after `finishBatch`.
template <int kBatch, Source S>
__device__ __forceinline__ Batch<kBatch> loadBatch(S& source, ThreadRange range, uint32_t end) {
  Batch<kBatch> batch;
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    batch.index[k] = range.at(k);
    if constexpr (PhasedSource<S>) {
      source.start();
    } else {
      batch.value[k] = source.loadIf(range.at(k) < end, range.at(k));
    }
  }
  return batch;
}

template <Source S, int kBatch>
__device__ __forceinline__ void finishBatch(S& source, Batch<kBatch>& batch) {
  if constexpr (PhasedSource<S>) {
    batch.value[0] = source.finish();
  }
}

/// Sends the vector at an `index` of this rank's input, which must not be empty, to all peers.
template <int kCapacity>
__device__ __forceinline__ void pushOnce(ThreadStep& step, bool wanted, uint32_t index,
                                         Vector value) {
  const uint32_t slot = oneShotSlotOf<kCapacity>(step.group().rankAt(1));
  const int spacing = kIsMirror ? static_cast<int>(slot) : 0;
  PushSlots<kCapacity>(step).sendToAll(wanted, slot + index, value, 0, spacing);
}

/// Only the vectors before `end` are sent.
template <int kCapacity, int kBatch>
__device__ __forceinline__ void pushBatch(Step& step, Batch<kBatch>& batch, uint32_t end) {
  step.stall(Point::kSend);
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    batch.value[k] = neverEmpty(batch.value[k]);
    pushOnce<kCapacity>(step, batch.index[k] < end, batch.index[k], batch.value[k]);
  }
}

/// Where two blocks fit on a multiprocessor, the next kernel has room to start early. A
/// PhasedSource would then spill its loads.
template <Source S, Epilogue E, int kCapacity, int kBatch>
constexpr int kResidentBlocks =
    !PhasedSource<S> && kBatch == 1 && (E::kIsElementwise || kCapacity <= 4) ? 2 : 1;

template <Source S, Epilogue E, int kCapacity, int kBatch>
__global__ __launch_bounds__(kMaxThreads, kResidentBlocks<S, E, kCapacity, kBatch>)  //
    void pushOneShotKernel(CAR_PARAMETER Group group, CAR_PARAMETER typename E::Args epilogueArgs,
                           CAR_PARAMETER FusedTask task,
                           CAR_PARAMETER typename S::Args sourceArgs) {
  // A short lean push has a block for the headers, and no thread has a second vector.
  constexpr bool kOnce = E::kIsLean && kBatch == 1;
  if (kOnce && threadIdx.x >= blockDim.x - task.rollCallThreads) {
    callRoll(group);
    return;
  }
  const uint32_t end = task.vectors();
  S source(group, task, sourceArgs);
  E epilogue(group, task, epilogueArgs);
  ThreadRange range = epilogue.range();
  if constexpr (PhasedSource<S>) {
    static_assert(kOnce);
    source.guess(range.at(0) < end, range.at(0));
  }

  pdlWait(group, epilogueArgs, task.input, task.signature.count, sourceArgs);
  if constexpr (!kOnce) {
    letOtherBlocksLaunchDependents();
  } else if (blockIdx.x < task.headerBlocks) {
    return onlyExchangeHeaders(group, task, epilogue);
  }
  Batch<kBatch> next = loadBatch<kBatch>(source, range, end);  // This overlaps the step's loads.
  epilogue.loadConstants();
  Step step(group);
  finishBatch(source, next);
  const auto pushNext = [&] {
    if (range = range.after(kBatch); range.lead < end) {
      next = loadBatch<kBatch>(source, range, end);
      pushBatch<kCapacity>(step, next, end);
    }
  };
  if constexpr (kOnce) {
    pushBatch<kCapacity>(step, next, task.isPushed ? 0 : end);
  } else {
    sendWithHeaders(step, task.signature, [&] { pushBatch<kCapacity>(step, next, end); });
  }
  while (range.lead < end) {
    Batch<kBatch> own = next;
    if constexpr (kBatch > 1) {
      pushNext();  // A long message stays a batch ahead, so only its first waits for a crossing.
    }
    reducePushed<kCapacity>(step, end, epilogue, own, [&](int k, int sender) {
      return PushSlots<kCapacity>(step).own(own.index[k]) + oneShotSlotOf<kCapacity>(sender);
    });
    // A thread without a vector has heard from no peer.
    if ((!kOnce || task.rollCallThreads == 0) && own.index[0] < end) {
      pdlLaunchDependents();
    }
    deliver<kBatch>(step, epilogue, own);
    if constexpr (kOnce) {
      break;
    } else if constexpr (kBatch == 1) {
      pushNext();
    }
  }
  epilogue.finish(step);
}

template <>
struct Launcher<Method::kPushOneShot> {
  static void layOut(FusedLaunch& call) {
    call.task.headerBlocks = headerBlocksFor(call.group, call.task.vectors());
    call.isLong = call.task.headerBlocks == 0;
    // Small blocks with full batches leave the next kernel room to start.
    const uint32_t batch = call.isLong && call.group.worldSize == 2 ? fitted::kLongPushBatch : 1;
    call.grid = spreadLaunch(call.group, divideUp(call.task.vectors(), batch), call.stream,
                             call.task.headerBlocks);
  }

  /// A tiny message spreads over smaller blocks, and each gets a warp for the roll call.
  static void addRollCall(FusedLaunch& call, uint32_t threads) {
    static_assert(2 * fitted::kPushesInTinyBlock / kMaxPeers >= kMaxBlocks, "see spreadLaunch");
    if (const uint32_t vectors = call.task.vectors(); isTiny(call.group, vectors)) {
      call.grid = spreadLaunch(call.group, vectors, call.stream, 1, threads);
      call.task.rollCallThreads = kWarp;
      call.grid.threads += kWarp;
    }
  }

  /// Only two ranks push long messages in batches.
  template <Source S, Epilogue E, int kCapacity>
  static bool queue(FusedLaunch& call, const S::Args& source, const E::Args& epilogue) {
    if constexpr (E::kIsLean && E::kIsElementwise) {
      addRollCall(call, fitted::kPushesInTinyBlock / kCapacity);
    }
    if constexpr (!std::is_integral_v<typename E::Element>) {
      const auto inBatchesOf = [&]<int kBatch>() {
        launch<pushOneShotKernel<S, E, kCapacity, kBatch>, kCapacity>(call.grid, call.group,
                                                                      epilogue, call.task, source);
        return true;
      };
      if (!call.isLong) {
        return inBatchesOf.template operator()<1>();
      }
      if constexpr (!PhasedSource<S> && (kCapacity == 2 || !E::kIsLean)) {
        return inBatchesOf.template operator()<kCapacity == 2 ? fitted::kLongPushBatch : 1>();
      }
    }
    return false;
  }
};

}  // namespace car
