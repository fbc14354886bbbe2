// One-shot by pushing, for small messages: one crossing of the link, and no barrier.
//
// 1. Each thread writes its vectors of the input to this rank's slot in every peer's heap.
// 2. It polls its own heap's slots until the peers' vectors are there, reduces them, and empties
//    the slots again. The data is its own signal: an empty word is all ones.
// Block 0 meanwhile exchanges the headers.
//
// Steps alternate between two sets of slots. A rank ends a step only with every peer's header,
// which the peer sent after emptying the slots of the step before. So those are free for the next.

#include <algorithm>

#include "exchange/step.cuh"
#include "fused/instances.cuh"

namespace car {
namespace {

constexpr uint64_t kEmpty = ~uint64_t{0};

// A word of all ones holds only NaNs, and still does without its top bit.
__device__ Vector neverEmpty(Vector value) {
  return {value.low == kEmpty ? kEmpty >> 1 : value.low,
          value.high == kEmpty ? kEmpty >> 1 : value.high};
}

template <int kCapacity>
class Slots {
 public:
  __device__ Slots(const Group& group, const Step& step)
      : group_(group),
        set_(HeapMap::kSlots + (step.number() % 2 * HeapMap::slotSetBytes(kCapacity))) {}

  __device__ Vector* outgoing(int peer, uint32_t i) const { return at(peer, group_.rank, i); }
  __device__ Vector* incoming(int peer, uint32_t i) const { return at(group_.rank, peer, i); }

 private:
  __device__ Vector* at(int receiver, uint32_t sender, uint32_t i) const {
    constexpr uint32_t kSlotVectors = pushLimit(kCapacity) / kVectorBytes;
    return reinterpret_cast<Vector*>(group_.heaps[receiver] + set_) + i +
           (sender % HeapMap::slots(kCapacity) * kSlotVectors);
  }

  const Group& group_;
  uint32_t set_;
};

template <int kCapacity, class Body>
__device__ __forceinline__ void forEachPeer(const Step& step, const Body& body) {
#pragma unroll
  for (int rank = 0; rank < kCapacity; ++rank) {
    if (step.isPeer(rank)) {
      body(rank);
    }
  }
}

template <class T, int kCapacity>
CAR_FUSED_KERNEL void pushOneShotKernel(const __grid_constant__ Group group,
                                        const __grid_constant__ FusedTask task) {
  const LocalSpan input(task.input, task.bytes);
  const LocalSpan output(task.output, task.bytes);
  const uint32_t end = blockIdx.x == 0 ? 0 : input.vectors();
  const uint32_t first = threadInGrid() - blockDim.x;
  const uint32_t stride = threadsInGrid() - blockDim.x;

  awaitEarlierKernels();
  if (group.experiment & 4) admitNextKernel();
  Step step(group);
  // Loaded before anything depends on the step, so that the two loads overlap.
  const Vector head = first < end ? input.load(first) : Vector{};
  const auto own = [&](uint32_t i) { return neverEmpty(i == first ? head : input.load(i)); };

  if (const int peer = static_cast<int>(threadIdx.x); blockIdx.x == 0 && step.isPeer(peer)) {
    const Signature ours = step.signedWithRefusals(task.signature);
    step.sendHeader(peer, ours);
    step.receiveHeader(peer, ours);
  }

  const Slots<kCapacity> slots(group, step);
  for (uint32_t i = first; i < end && step.ok(); i += stride) {
    const Vector value = own(i);
    forEachPeer<kCapacity>(step, [&](int peer) { storeRelaxed(slots.outgoing(peer, i), value); });
  }
  for (uint32_t i = first; i < end && step.ok(); i += stride) {
    Vector values[kCapacity];
    const Vector value = own(i);
    const bool arrived = step.await([&] {
#pragma unroll
      for (int rank = 0; rank < kCapacity; ++rank) {
        values[rank] = step.isPeer(rank) ? loadRelaxed(slots.incoming(rank, i)) : value;
      }
      int awaited = kNobody;
      forEachPeer<kCapacity>(step, [&](int peer) {
        awaited = values[peer].low == kEmpty || values[peer].high == kEmpty ? peer : awaited;
      });
      return awaited;
    });
    if (arrived) {
      forEachPeer<kCapacity>(
          step, [&](int peer) { storeRelaxed(slots.incoming(peer, i), {kEmpty, kEmpty}); });
      output.store(i, reduceVectors<T>(values, group.worldSize, task.reduction, i));
    }
  }
  step.finish(output, task.reduction.dtype);
}

struct Family {
  using Kernel = void (*)(Group, FusedTask);

  template <class T, int kCapacity>
  static Kernel kernel() {
    if constexpr (std::is_integral_v<T>) {
      return nullptr;
    } else {
      return pushOneShotKernel<T, kCapacity>;
    }
  }
};

}  // namespace

void pushOneShot(const Group& group, const FusedTask& task, Stream stream) {
  // Latency decides, so the vectors are spread over many small blocks before any block grows.
  const uint32_t vectors = divideUp<uint32_t>(task.bytes, kVectorBytes);
  const uint32_t workers = group.maxBlocks - 1;
  const uint32_t threads =
      std::clamp<uint32_t>(roundUp(divideUp(vectors, workers), 32U), kMinThreads << ((group.experiment >> 4) & 3), kMaxThreads);
  const uint32_t blocks = 1 + std::min(workers, divideUp(vectors, threads));
  launch(instanceFor<Family>(task.reduction.dtype, group.worldSize),
         {blocks, threads, stream, group.dependentLaunch}, group, task);
}

void loadPushOneShot(int worldSize) {
  loadInstances<Family>(worldSize);
}

}  // namespace car
