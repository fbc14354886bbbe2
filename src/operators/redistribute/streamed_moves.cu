// Moves parts of any size, in the rounds of device/rounds.cuh.

#include "compute/launch.cuh"
#include "compute/vector.cuh"
#include "device/rounds.cuh"
#include "exchange/exchange.h"
#include "operators/redistribute/pusher.cuh"

namespace car {
namespace {

struct Streaming {
  /// A chunk has `chunk` vectors. The parts for rank r and from it need `rounds[r]` rounds.
  uint32_t chunk;
  uint32_t rounds[kMaxPeers];
  /// Whether all peers read the first of `sent`.
  bool isShared;
};

class Round {
 public:
  __device__ Round(const Group& group, const MoveTask& task, const Streaming& plan, uint32_t number)
      : group_(group),
        task_(task),
        plan_(plan),
        begin_(number * plan.chunk),
        end_(min(begin_ + plan.chunk, task.longest)),
        half_(number % 2) {}

  __device__ __forceinline__ void stage() const {
    for (uint32_t i = begin_ + threadInGrid(); i < end_; i += threadsInGrid()) {
      Vector values[kMaxPeers];
#pragma unroll
      for (int peer = 0; peer < kMaxPeers; ++peer) {
        values[peer] = loadFrom(task_.sent[peer], i);
      }
#pragma unroll
      for (int peer = 0; peer < kMaxPeers; ++peer) {
        if (i < task_.sent[peer].vectors()) {
          *place(group_.rank, peer, i) = values[peer];
        }
      }
    }
  }

  // Returns the value that stands in for a vector that does not come from `peer`.
  template <class T>
  __device__ __forceinline__ Vector unsent(int peer, Vector own) const {
    if constexpr (kReduces<T>) {
      return peer == group_.rank ? own : neutral<T>();
    } else {
      return {};
    }
  }

  template <class T>
  __device__ __forceinline__ void read() const {
    const int slot = plan_.isShared ? 0 : group_.rank;
    for (uint32_t i = begin_ + threadInGrid(); i < end_; i += threadsInGrid()) {
      const Vector own = loadFrom(task_.own, i);
      Vector values[kMaxPeers];
#pragma unroll
      for (int peer = 0; peer < kMaxPeers; ++peer) {
        values[peer] = loadRelaxedOr(i < task_.received[peer].vectors(), place(peer, slot, i),
                                     unsent<T>(peer, own));
      }
      if constexpr (kReduces<T>) {
        const Reduction reduction{task_.reduction.dtype, task_.reduction.op, {}};
        storeTo(task_.kept, i, reduceVectors<T>(values, group_.worldSize, reduction, 0));
      } else {
#pragma unroll
        for (int peer = 0; peer < kMaxPeers; ++peer) {
          storeTo(task_.received[peer], i, values[peer]);
        }
        storeTo(task_.kept, i, own);
      }
    }
  }

 private:
  __device__ Vector* place(int owner, int slot, uint32_t index) const {
    return areaIn(group_.heapOf(owner), HeapMap::kStaging) +
           ((((half_ * group_.worldSize) + slot) * plan_.chunk) + (index - begin_));
  }

  const Group& group_;
  const MoveTask& task_;
  const Streaming& plan_;
  uint32_t begin_;
  uint32_t end_;
  uint32_t half_;
};

// `meanwhile` runs while the header is on its way.
template <class T, class Meanwhile>
__device__ __forceinline__ void streamParts(Step& step, const MoveTask& task, const Streaming& plan,
                                            const Meanwhile& meanwhile) {
  const HeaderExchange<ChecksumTerm> headers(step, task.signature);
  headers.send({task.splits.term});
  meanwhile();
  const uint32_t rounds = step.thread() < kMaxPeers ? plan.rounds[step.thread()] : 0;
  moveInRounds(
      step, rounds, [&](uint32_t number) { Round(step.group(), task, plan, number).stage(); },
      [&](uint32_t /*rounds*/) { receiveAndCheckSplits(step, headers, task); },
      [&](uint32_t number) { Round(step.group(), task, plan, number).read<T>(); });
  closeReads(step, rounds > 0);
}

template <class T>
__global__ __launch_bounds__(kMaxThreads,
                             1) void streamedMovesKernel(CAR_PARAMETER Group group,
                                                         CAR_PARAMETER MoveTask task,
                                                         CAR_PARAMETER Streaming plan) {
  pdlWait();
  Step step(group);
  streamParts<T>(step, task, plan, [] {});
  step.finish(PoisonParts{task});
}

struct PoisonBoth {
  __device__ void operator()(uint32_t thread, uint32_t threads) const {
    streamed(thread, threads);
    pushed(thread, threads);
  }

  PoisonParts streamed;
  PoisonParts pushed;
};

// Each peer's parts are in one of the two tasks.
template <int kCapacity>
__global__ __launch_bounds__(kMaxThreads, 1) void mixedMovesKernel(CAR_PARAMETER Group group,
                                                                   CAR_PARAMETER MoveTask streamed,
                                                                   CAR_PARAMETER Streaming plan,
                                                                   CAR_PARAMETER MoveTask pushed,
                                                                   CAR_PARAMETER Items items) {
  pdlWait();
  Step step(group);
  const Pusher<Copied, kCapacity> pusher(step, group, pushed);
  const auto forEachItem = [&](const auto& body) {
#pragma unroll 1
    for (uint32_t number = threadInGrid(); number < items.count; number += threadsInGrid()) {
      body(items.at(group, number));
    }
  };
  streamParts<Copied>(step, streamed, plan, [&] {
    forEachItem([&](Item item) { pusher.send(item, loadToSend(group, pushed, item)); });
  });
  forEachItem([&](Item item) { pusher.receive(item); });
  step.finish(PoisonBoth{{streamed}, {pushed}});
}

uint32_t chunkVectors(int worldSize) {
  return pieceBytesIn({nullptr, kChunkBytes / 2}, worldSize) / kVectorBytes;
}

uint32_t roundsFor(const Group& group, uint32_t vectors) {
  return std::max(divideUp(vectors, chunkVectors(group.worldSize)), 1U);
}

}  // namespace

size_t streamedPartLimit(int worldSize) {
  return ((size_t{1} << kRoundBits) - 1) * chunkVectors(worldSize) * kVectorBytes;
}

void streamMoves(const Group& group, MoveTask task, const MoveSpec& spec, Stream stream) {
  Streaming plan{
      .chunk = chunkVectors(group.worldSize),
      .rounds = {},
      .isShared = spec.kind == Operator::kAllGather || spec.kind == Operator::kBroadcast};
  std::fill_n(plan.rounds, group.worldSize, roundsFor(group, task.longest));
  if (plan.isShared) {
    const PitchedSpan shared = task.sent[group.peerAt(0)];
    std::ranges::fill(task.sent, PitchedSpan{});
    task.sent[0] = shared;
  }
  const uint32_t blocks =
      std::clamp<uint32_t>(divideUp<uint32_t>(task.longest, kMaxThreads), 1, group.maxBlocks);
  const auto of = [&]<class T>(T /*type*/) {
    launch<streamedMovesKernel<T>, kForGroupsWithHeaps>(
        {blocks, kMaxThreads, stream, group.dependentLaunch}, group, task, plan);
  };
  spec.reduces() ? visit(spec.dtype, of) : of(Copied{});
}

void unevenMoves(const Group& group, const MoveTask& task, const MoveSpec& spec,
                 std::optional<size_t> pushedBytes, Stream stream) {
  if (size_t{task.longest} * kVectorBytes <= pushedBytes) {
    pushMoves(group, task, spec, stream);
    return;
  }
  Streaming plan{.chunk = chunkVectors(group.worldSize), .rounds = {}, .isShared = false};
  plan.rounds[group.rank] = roundsFor(group, task.own.vectors());
  MoveTask streamed = task;
  MoveTask pushed{.reduction = task.reduction, .bytePoison = task.bytePoison};
  for (int peerIndex = 0; peerIndex < group.worldSize - 1; ++peerIndex) {
    const int peer = group.peerAt(peerIndex);
    const uint32_t vectors = std::max(task.sent[peer].vectors(), task.received[peer].vectors());
    if (size_t{vectors} * kVectorBytes <= pushedBytes) {
      std::swap(pushed.sent[peer], streamed.sent[peer]);
      std::swap(pushed.received[peer], streamed.received[peer]);
      pushed.longest = std::max(pushed.longest, vectors);
    } else {
      plan.rounds[peer] = roundsFor(group, vectors);
    }
  }
  // Ranks that stream to each other must have the same grid, so they take the largest.
  withCapacity(group.worldSize, [&]<int kCapacity>() {
    launch<mixedMovesKernel<kCapacity>, kCapacity>(
        {group.maxBlocks, kMaxThreads, stream, group.dependentLaunch}, group, streamed, plan,
        pushed, Items::of(pushed, group.worldSize - 1));
  });
}

}  // namespace car
