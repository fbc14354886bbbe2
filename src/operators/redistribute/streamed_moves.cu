// Moves parts of any size, in rounds. In round t, a block
//
// 1. copies its vectors of the next chunk of each peer's part to half t % 2 of its staging area;
// 2. tells the peers' blocks of its number, and hears the same from them;
// 3. reads its vectors of their chunks, and stores or reduces them.
//
// Two ranks take only the rounds that their parts for each other need. So no rank has to know the
// sizes of an uneven all-to-all between the others.

#include "compute/launch.cuh"
#include "compute/vector.cuh"
#include "device/pull.cuh"
#include "exchange/exchange.h"
#include "operators/redistribute/moves.cuh"

namespace car {
namespace {

struct Streaming {
  /// A chunk has `chunk` vectors. Peer p needs `rounds[p]` rounds, and none more than `mostRounds`.
  uint32_t chunk;
  uint32_t rounds[kMaxPeers];
  uint32_t mostRounds;
  /// Whether all peers read the first of `sent`.
  bool isShared;
  TilingChecksum splits;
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

template <class T>
__global__ __launch_bounds__(kMaxThreads,
                             1) void streamedMovesKernel(CAR_PARAMETER Group group,
                                                         CAR_PARAMETER MoveTask task,
                                                         CAR_PARAMETER Streaming plan) {
  pdlWait();
  Step step(group);
  const int peer = static_cast<int>(threadIdx.x);
  const HeaderExchange<ChecksumTerm> headers(step, task.signature);
  headers.send({plan.splits.term});
  for (uint32_t number = 0; number < plan.mostRounds; ++number) {
    const Round round(group, task, plan, number);
    step.stall(Point::kSend);
    if (step.ok()) {
      round.stage();
    }
    const bool signals = step.sync() && step.isPeer(peer) && number < plan.rounds[peer];
    if (signals) {
      announceRounds(step, peer, number + 1);
    }
    if (number == 0 && peer < kWarp) {
      checkTiling(step, plan.splits, headers.receive().term, Cause::kOtherSplits);
    }
    if (signals) {
      awaitRounds(step, peer, number + 1);
    }
    if (!step.sync()) {
      break;
    }
    step.stall(Point::kRead);
    round.read<T>();
  }
  closeInputs(step);
  step.finish(PoisonParts{task});
}

uint32_t chunkVectors(int worldSize) {
  return pieceBytesIn({nullptr, kChunkBytes / 2}, worldSize) / kVectorBytes;
}

}  // namespace

size_t streamedPartLimit(int worldSize) {
  return ((size_t{1} << kRoundBits) - 1) * chunkVectors(worldSize) * kVectorBytes;
}

void streamMoves(const Group& group, MoveTask task, const MoveSpec& spec, uint64_t term,
                 Stream stream) {
  const bool uneven = spec.kind == Operator::kUnevenAllToAll;
  Streaming plan{.chunk = chunkVectors(group.worldSize),
                 .rounds = {},
                 .mostRounds = 0,
                 .isShared = spec.kind == Operator::kAllGather || spec.kind == Operator::kBroadcast,
                 .splits = {term & TilingChecksum::kMask, 0}};
  const auto roundsFor = [&](uint32_t vectors) {
    return std::max(divideUp(vectors, plan.chunk), 1U);
  };
  plan.mostRounds = roundsFor(task.longest);
  for (int peer = 0; peer < group.worldSize; ++peer) {
    plan.rounds[peer] =
        uneven ? roundsFor(std::max(task.sent[peer].vectors(), task.received[peer].vectors()))
               : plan.mostRounds;
  }
  if (plan.isShared) {
    const PitchedSpan shared = task.sent[(group.rank + 1) % group.worldSize];
    std::ranges::fill(task.sent, PitchedSpan{});
    task.sent[0] = shared;
  }
  // All ranks must have the same grid, so an uneven all-to-all takes the largest.
  const uint32_t blocks =
      uneven
          ? group.maxBlocks
          : std::clamp<uint32_t>(divideUp<uint32_t>(task.longest, kMaxThreads), 1, group.maxBlocks);
  const auto of = [&]<class T>(T /*type*/) {
    launch<streamedMovesKernel<T>, kForGroupsWithHeaps>(
        {blocks, kMaxThreads, stream, group.dependentLaunch}, group, task, plan);
  };
  spec.reduces() ? visit(spec.dtype, of) : of(Copied{});
}

}  // namespace car
