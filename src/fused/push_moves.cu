// Small parts are pushed: one crossing of the link, and no barrier.
//
// 1. Each rank writes each peer's part to its slot in that peer's heap.
// 2. It polls its own heap's slots for the peers' parts, and stores or reduces them.
//
// A move keeps every bit, but a word of all ones cannot be pushed. It travels without its top bit,
// and a vector with a word like that has its top bits follow in a second slot.

#include "fused/instances.cuh"
#include "fused/moves.cuh"

namespace car {
namespace {

__device__ bool isAmbiguous(Vector pushed) {
  return pushed.low == kEmpty >> 1 || pushed.high == kEmpty >> 1;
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
    return {each, each * parts};
  }

  // Ranks start at different peers, and end with themselves.
  __device__ Item at(const Group& group, uint32_t number) const {
    const int next = group.rank + 1 + static_cast<int>(number / inPart);
    return {next < group.worldSize ? next : next - group.worldSize, number % inPart};
  }

  uint32_t inPart;
  uint32_t count;
};

template <class T, int kCapacity>
class Pusher {
 public:
  __device__ Pusher(Step& step, const Group& group, const MoveTask& task)
      : step_(step), group_(group), task_(task) {}

  __device__ __forceinline__ void send(Item item) const {
    const bool stays = item.rank == group_.rank;
    const Strip& part = stays ? task_.own : task_.sent[item.rank];
    const Vector value = loadFrom(part, item.index);
    const Vector pushed = neverEmpty(value);
    const bool goes = !stays && step_.ok() && item.index < part.vectors();
    storeRelaxedIf(goes, slot(item.rank, group_.rank, item.index), pushed);
    if constexpr (!kReduces<T>) {
      storeRelaxedIf(goes && isAmbiguous(pushed),
                     slot(item.rank, kCapacity + group_.rank, item.index),
                     {value.low >> 63, value.high >> 63});
      if (stays) {
        storeTo(task_.kept, item.index, value);
      }
    }
  }

  __device__ __forceinline__ void reduce(uint32_t index) const {
    Placed<1> sum{{index}, {neverEmpty(loadFrom(task_.own, index))}};
    reducePushed<kCapacity>(
        step_, group_, task_.kept.vectors(), Reducer<T>{task_.reduction}, sum,
        [&](int /*k*/, int sender) { return slot(group_.rank, sender, index); });
    storeTo(task_.kept, index, sum.value[0]);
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
    storeTo(part, item.index, value);
  }

 private:
  static constexpr uint32_t kSlotVectors = HeapMap::sliceSlotBytes(kCapacity) / kVectorBytes;

  __device__ Vector* slot(int receiver, uint32_t number, uint32_t index) const {
    return inSlots<kCapacity>(group_, step_, receiver, (number * kSlotVectors) + index);
  }

  __device__ __forceinline__ Vector take(Item item, uint32_t number) const {
    Vector value;
    receivePushed(step_, [&](const auto& body) {
      body(value, {true, item.rank, slot(group_.rank, number, item.index), {}});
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
  // Only block 0 is sure to hear from every peer, so it must not admit the next kernel before that.
  const Walk start = Walk::flat(1);
  awaitEarlierKernels(group, task, items);
  Step step(group);
  const Pusher<T, kCapacity> pusher(step, group, task);
  sendWithHeaders(step, task.signature, [&] {
    step.stall(Point::kSend);
    for (Walk walk = start; walk.lead < items.count; walk = walk.after(1)) {
      pusher.send(items.at(group, walk.lead));
    }
  });
  const uint32_t end = kReduces<T> ? task.longest : items.count;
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
