// The kernel of a move whose parts are all pushed.

#include "operators/redistribute/pusher.cuh"

namespace car {
namespace {

template <class T, int kCapacity>
__global__ __launch_bounds__(kMaxThreads, 2) void pushMovesKernel(CAR_PARAMETER Group group,
                                                                  CAR_PARAMETER MoveTask task,
                                                                  CAR_PARAMETER Items items) {
  const ThreadRange start = ThreadRange::flat(1);
  Item item = items.at(group, min(start.lead, items.count - 1));
  pdlWait(group, task, items);
  // Only block 0 is sure to hear from every peer, so the next kernel must not start until it has.
  if (blockIdx.x == 0) {
    Step step(group);
    const HeaderExchange<ChecksumTerm> headers(step, task.signature);
    headers.send({task.splits.term});
    receiveAndCheckSplits(step, headers, task);
    step.finish(PoisonParts{task});
    return;
  }
  // This load comes before the step, so that the loads of both overlap.
  Vector value = loadToSend(group, task, item);
  Step step(group);
  const Pusher<T, kCapacity> pusher(step, group, task);
  step.stall(Point::kSend);
#pragma unroll 1
  for (ThreadRange range = start; range.lead < items.count;) {
    pusher.send(item, value);
    if (range = range.after(1); range.lead < items.count) {
      item = items.at(group, range.lead);
      value = loadToSend(group, task, item);
    }
  }
  const uint32_t end = kReduces<T> ? task.longest : items.count;
#pragma unroll 1
  for (ThreadRange range = start; range.lead < end; range = range.after(1)) {
    if constexpr (kReduces<T>) {
      pusher.reduce(range.lead);
    } else {
      pusher.receive(items.at(group, range.lead));
    }
  }
  step.finish(PoisonParts{task});
}

}  // namespace

void pushMoves(const Group& group, const MoveTask& task, const MoveSpec& spec, Stream stream) {
  const Items items = Items::of(task, group.worldSize - (spec.reduces() ? 1 : 0));
  const Launch grid = spreadLaunch(group, items.count, stream, 1);
  withCapacity(group.worldSize, [&]<int kCapacity>() {
    static_assert(partPushLimit((kCapacity / 2) + 1) <= HeapMap::sliceSlotBytes(kCapacity));
    const auto of = [&]<class T>(T /*type*/) {
      launch<pushMovesKernel<T, kCapacity>, kCapacity>(grid, group, task, items);
    };
    spec.reduces() ? visitFloating(spec.dtype, of) : of(Copied{});
  });
}

}  // namespace car
