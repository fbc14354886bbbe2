// Small parts are pushed: one crossing of the link, and no barrier.
//
// 1. Each rank writes each peer's part to its slot in that peer's heap.
// 2. It polls its own heap's slots for the peers' parts, and stores or reduces them.
//
// A move keeps every bit, but a word of all ones cannot be pushed. It travels without its top bit,
// and a vector with a word like that has its top bits follow in a second slot.

#include "fused/instances.cuh"
#include "fused/moves.cuh"
#include "fused/push.cuh"

namespace car {
namespace {

__device__ bool isAmbiguous(Vector pushed) {
  return pushed.low == kEmpty >> 1 || pushed.high == kEmpty >> 1;
}

__device__ __noinline__ Vector loadAnywhere(const Strip& strip, uint32_t index) {
  return loadFrom(strip, index);
}

__device__ __noinline__ void storeAnywhere(const Strip& strip, uint32_t index, Vector value) {
  storeTo(strip, index, value);
}

__device__ bool isInFirstRow(const Strip& strip, uint32_t index) {
  return index < min(strip.alignedVectors, strip.rowVectors);
}

// As `loadFrom` and `storeTo`, with all but the usual case out of the way.

__device__ __forceinline__ Vector loadPart(const Strip& strip, uint32_t index) {
  if (!isInFirstRow(strip, index)) [[unlikely]] {
    return loadAnywhere(strip, index);
  }
  return loadNowIf(true, reinterpret_cast<const Vector*>(strip.data) + index);
}

__device__ __forceinline__ void storePart(const Strip& strip, uint32_t index, Vector value) {
  const bool isNear = isInFirstRow(strip, index);
  storeNowIf(isNear, reinterpret_cast<Vector*>(strip.data) + index, value);
  if (!isNear) [[unlikely]] {
    storeAnywhere(strip, index, value);
  }
}

// What `reducePushed` needs of an epilogue.
template <class T>
struct Reducer {
  using Element = T;

  __device__ Vector fetch(uint32_t /*index*/) const { return {}; }

  template <int kCapacity>
  __device__ __forceinline__ Vector settle(const Vector (&values)[kCapacity], int sources,
                                           Vector /*fetched*/, uint32_t /*index*/) const {
    return reduceVectors<T>(values, sources, {reduction.dtype, reduction.op, {}}, 0);
  }

  const Reduction& reduction;
};

// A vector of the part for a rank, or from it.
struct Item {
  int rank;
  uint32_t index;
};

// Latency decides, so a thread has one rank's vector and not every rank's. A warp has one rank.
struct Items {
  static Items of(const MoveTask& task, int parts) {
    const auto each = roundUp<uint32_t>(larger(task.longest, 1U), kWarp);
    return {each, each * parts, divideUp(uint64_t{1} << 40, uint64_t{each})};
  }

  __device__ Item at(const Group& group, uint32_t number) const {
    const auto turn = static_cast<uint32_t>(number * inverse >> 40);
    return {group.peerAt(static_cast<int>(turn)), number - (turn * inPart)};
  }

  uint32_t inPart;
  uint32_t count;
  /// Of `inPart`, and exact for all parts that are pushed. A division would delay the first load.
  uint64_t inverse;
};

__device__ __forceinline__ Vector loadToSend(const Group& group, const MoveTask& task, Item item) {
  return loadPart(item.rank == group.rank ? task.own : task.sent[item.rank], item.index);
}

template <class T, int kCapacity>
class Pusher {
 public:
  __device__ Pusher(Step& step, const Group& group, const MoveTask& task)
      : step_(step), group_(group), task_(task) {}

  __device__ __forceinline__ void send(Item item, Vector value) const {
    const bool stays = item.rank == group_.rank;
    const Vector pushed = neverEmpty(value);
    const bool goes = !stays && step_.ok() && item.index < task_.sent[item.rank].vectors();
    storeRelaxedIf(goes, slot(group_.heaps[item.rank], group_.rank, item.index), pushed);
    if constexpr (!kReduces<T>) {
      storeRelaxedIf(goes && isAmbiguous(pushed),
                     slot(group_.heaps[item.rank], kCapacity + group_.rank, item.index),
                     {value.low >> 63, value.high >> 63});
      if (stays) {
        storePart(task_.kept, item.index, value);
      }
    }
  }

  __device__ __forceinline__ void reduce(uint32_t index) const {
    Placed<1> sum{{index}, {neverEmpty(loadPart(task_.own, index))}};
    reducePushed<kCapacity>(
        step_, group_, task_.kept.vectors(), Reducer<T>{task_.reduction}, sum,
        [&](int /*k*/, int sender) { return slot(group_.ownHeap, sender, index); });
    storePart(task_.kept, index, sum.value[0]);
  }

  __device__ __forceinline__ void receive(Item item) const {
    const Strip& part = task_.received[item.rank];
    if (item.index >= part.vectors()) {
      return;
    }
    step_.stall(Point::kRead);
    Vector value = take(item, item.rank);
    admitNextKernel();
    if (isAmbiguous(value)) [[unlikely]] {
      const Vector tops = take(item, kCapacity + item.rank);
      value.low |= tops.low << 63;
      value.high |= tops.high << 63;
    }
    storePart(part, item.index, value);
  }

 private:
  static constexpr uint32_t kSlotVectors = HeapMap::sliceSlotBytes(kCapacity) / kVectorBytes;

  __device__ Vector* slot(std::byte* receiver, uint32_t number, uint32_t index) const {
    return inSlots<kCapacity>(receiver, step_, (number * kSlotVectors) + index);
  }

  __device__ __forceinline__ Vector take(Item item, uint32_t number) const {
    Vector value;
    receivePushed(step_, [&](const auto& body) {
      body(value, {true, item.rank, slot(group_.ownHeap, number, item.index), {}});
    });
    return value;
  }

  Step& step_;
  const Group& group_;
  const MoveTask& task_;
};

template <class T, int kCapacity>
__global__ __launch_bounds__(kMaxThreads,
                             2) void pushMovesKernel(const __grid_constant__ Group group,
                                                     const __grid_constant__ MoveTask task,
                                                     const __grid_constant__ Items items) {
  const Walk start = Walk::flat(1);
  Item item = items.at(group, min(start.lead, items.count - 1));
  awaitEarlierKernels(group, task, items);
  // Only block 0 is sure to hear from every peer, so it must not admit the next kernel before that.
  if (blockIdx.x == 0) {
    Step step(group);
    step.compareHeaders(task.signature);
    step.finish(PoisonParts{task});
    return;
  }
  // Before the step, so that the loads of both overlap.
  Vector value = loadToSend(group, task, item);
  Step step(group);
  const Pusher<T, kCapacity> pusher(step, group, task);
  step.stall(Point::kSend);
#pragma unroll 1
  for (Walk walk = start; walk.lead < items.count;) {
    pusher.send(item, value);
    if (walk = walk.after(1); walk.lead < items.count) {
      item = items.at(group, walk.lead);
      value = loadToSend(group, task, item);
    }
  }
  const uint32_t end = kReduces<T> ? task.longest : items.count;
#pragma unroll 1
  for (Walk walk = start; walk.lead < end; walk = walk.after(1)) {
    if constexpr (kReduces<T>) {
      pusher.reduce(walk.lead);
    } else {
      pusher.receive(items.at(group, walk.lead));
    }
  }
  step.finish(PoisonParts{task});
}

template <bool kReducing>
struct Family {
  using Kernel = void (*)(Group, MoveTask, Items);

  template <class T, int kCapacity>
  static Kernel kernel() {
    static_assert(partPushLimit((kCapacity / 2) + 1) <= HeapMap::sliceSlotBytes(kCapacity));
    if constexpr (std::is_integral_v<T>) {
      return nullptr;
    } else {
      return pushMovesKernel<std::conditional_t<kReducing, T, Copied>, kCapacity>;
    }
  }
};

auto copying(int worldSize) {
  return instanceFor<Family<false>>(DType::kFloat32, worldSize);
}

}  // namespace

void pushMoves(const Group& group, const MoveTask& task, const MoveSpec& spec, Stream stream) {
  const Items items = Items::of(task, group.worldSize - (spec.reduces() ? 1 : 0));
  launch(spec.reduces() ? instanceFor<Family<true>>(spec.dtype, group.worldSize)
                        : copying(group.worldSize),
         spreadLaunch(group, items.count, stream, 1), group, task, items);
}

void loadPushMoves(int worldSize) {
  loadInstances<Family<true>>(worldSize);
  preload(copying(worldSize));
}

}  // namespace car
