// A plain lookup by pushing, for a few floating rows: one crossing of the link, and no barrier.
//
// 1. A row's owner writes it to its own output, and to the row's place in every peer's slots.
// 2. The others poll that place, copy the row to their output, and empty the place again. They need
//    not know who the owner is.
// Block 0 meanwhile exchanges the headers, and so ends the wait for a row that no rank will send.

#include "compute/segments.cuh"
#include "exchange/inspection.cuh"
#include "fused/lookup_kernels.h"
#include "fused/push.cuh"

namespace car {
namespace {

// The indices' digest and the tiling's share travel in the header. One warp calls.
__device__ void compareCalls(Step& step, const Group& group, const LookupCall& call,
                             const EmbeddingTask& task, int64_t firstIndex) {
  constexpr int kBatch = 8;
  const auto tokens = static_cast<uint32_t>(task.indices.count);
  Signature ours = step.signedWithRefusals(call.signature);
  Inspector inspector(group);
  const auto inspect = [&](uint32_t token, int64_t index) {
    if (token < tokens) {
      inspectIndex(task, token, index, inspector);
    }
  };
  inspect(threadIdx.x, firstIndex);
  for (uint32_t first = kWarp + threadIdx.x; first < tokens; first += kBatch * kWarp) {
    int64_t indices[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      indices[k] = task.indices[min(first + (k * kWarp), tokens - 1)];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      inspect(first + (k * kWarp), indices[k]);
    }
  }
  ours.addToDigest(inspector.takeDigest());
  uint64_t share = 0;
  if (const int peer = static_cast<int>(threadIdx.x); step.isPeer(peer)) {
    step.sendHeader(peer, ours, call.tiling.share * kVectorBytes);
    share = reinterpret_cast<uintptr_t>(step.receiveHeader(peer, ours)) / kVectorBytes;
  }
  checkTiling(step, group, call.tiling, share);
}

// A row is cut into strips of `kBatch` vectors for each thread of a warp.
struct Strips {
  static Strips of(const EmbeddingTask& task, uint32_t batch) {
    const auto vectors = static_cast<uint32_t>(task.table.row.bytes() / kVectorBytes);
    const uint32_t inRow = divideUp(vectors, batch * kWarp);
    return {vectors, inRow, static_cast<uint32_t>(task.indices.count * inRow)};
  }

  uint32_t vectorsInRow;
  uint32_t inRow;
  uint32_t count;
};

// One thread's share of one.
template <int kBatch>
class Strip {
 public:
  __device__ Strip(const EmbeddingTask& task, const Strips& strips, uint32_t number)
      : index_(task.indices[number / strips.inRow]),
        inRow_((number % strips.inRow * kBatch * kWarp) + laneInWarp()),
        first_((number / strips.inRow * strips.vectorsInRow) + inRow_),
        left_(static_cast<int>(strips.vectorsInRow - inRow_)) {}

  using Values = Run<Vector, kBatch>;

  __device__ Values load(const Table& table) const {
    Values values{};
    if (!table.owns(index_)) {
      return values;
    }
    const auto* from = reinterpret_cast<const Vector*>(table.rowAt(index_)) + inRow_;
    if (isAligned(from) && !table.isStrided()) [[likely]] {
      forEach([&](int k, bool exists) { values[k] = exists ? from[k * kWarp] : Vector{}; });
    } else {
      forEach([&](int k, bool exists) {
        values[k] = readRow(table, index_, (inRow_ + (k * kWarp)) * int64_t{kVectorBytes},
                            exists ? kVectorBytes : 0);
      });
    }
    return values;
  }

  __device__ void send(const Step& step, const Group& group, const EmbeddingTask& task,
                       Values values) const {
    if (!task.table.owns(index_) || !step.ok()) {
      return;
    }
    step.stall(Point::kSend);
    forEach([&](int k, bool /*exists*/) { values[k] = neverEmpty(values[k]); });
#pragma unroll
    for (int rank = 0; rank < kMaxPeers; ++rank) {
      Vector* to = slot(step, group, rank);
      forEach([&](int k, bool exists) {
        storeRelaxedIf(exists && step.isPeer(rank), to + (k * kWarp), values[k]);
      });
    }
    store(task, values);
  }

  /// Also empties the slots.
  __device__ void receive(Step& step, const Group& group, const EmbeddingTask& task) const {
    if (task.table.owns(index_)) {
      return;
    }
    auto values = filledWith<kBatch>(missingRow(task));
    if (task.table.contains(index_)) {
      Vector* from = slot(step, group, group.rank);
      const auto poll = [&] {
        forEach(
            [&](int k, bool exists) { values[k] = loadRelaxedOr(exists, from + (k * kWarp), {}); });
        bool complete = true;
        forEach([&](int k, bool /*exists*/) { complete &= !isEmpty(values[k]); });
        return complete;
      };
      step.stall(Point::kRead);
      if (!step.await(poll, [] { return kSomePeer; })) {
        return;
      }
      step.stall(Point::kEmptying);
      forEach([&](int k, bool exists) {
        storeRelaxedIf(exists && step.keeps(Guard::kEmptying), from + (k * kWarp),
                       {kEmpty, kEmpty});
      });
    }
    store(task, values);
  }

 private:
  template <class Body>
  __device__ __forceinline__ void forEach(const Body& body) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      body(k, k * kWarp < left_);
    }
  }

  __device__ Vector* slot(const Step& step, const Group& group, int rank) const {
    const size_t set = step.slotSet() * HeapMap::slotSetBytes(group.worldSize);
    return reinterpret_cast<Vector*>(group.heaps[rank] + HeapMap::kSlots + set) + first_;
  }

  __device__ void store(const EmbeddingTask& task, const Values& values) const {
    forEach([&](int k, bool exists) {
      if (exists) {
        reinterpret_cast<Vector*>(task.output)[first_ + (k * kWarp)] = values[k];
      }
    });
  }

  int64_t index_;
  uint32_t inRow_;
  /// In the output.
  uint32_t first_;
  int left_;
};

template <int kBatch>
__global__ __launch_bounds__(kMaxThreads, kBatch == 1 ? 2 : 1) void pushEmbeddingKernel(
    const __grid_constant__ Group group, const __grid_constant__ LookupCall call,
    const __grid_constant__ EmbeddingTask task, const __grid_constant__ Strips strips) {
  const LocalSpan output(call.output.data, static_cast<uint32_t>(call.output.bytes));
  const uint32_t warps = (threadsInGrid() - blockDim.x) / kWarp;
  const uint32_t warp = (threadInGrid() - blockDim.x) / kWarp;

  awaitEarlierKernels(group, call, task, strips);
  // The first loads come before the step, so that the loads of both overlap.
  if (blockIdx.x == 0) {
    const int64_t index = task.indices[smaller<int64_t>(threadIdx.x, task.indices.count - 1)];
    Step step(group);
    if (threadIdx.x < kWarp) {
      compareCalls(step, group, call, task, index);
    }
    step.finish(output, task.dtype);
    return;
  }
  const Strip<kBatch> first(task, strips, min(warp, strips.count - 1));
  const auto values = first.load(task.table);
  Step step(group);
  if (warp < strips.count) {
    first.send(step, group, task, values);
    // All sends come first, so that no peer waits for a row while its owner waits for another.
    for (uint32_t number = warp + warps; number < strips.count; number += warps) {
      const Strip<kBatch> strip(task, strips, number);
      strip.send(step, group, task, strip.load(task.table));
    }
    first.receive(step, group, task);
    for (uint32_t number = warp + warps; number < strips.count; number += warps) {
      Strip<kBatch>(task, strips, number).receive(step, group, task);
    }
  }
  step.finish(output, task.dtype);
}

constexpr int kLongBatch = 8;

}  // namespace

// Only floating data has a bit pattern to spare, and one block reads all indices.
bool canPush(const EmbeddingTask& task) {
  constexpr int64_t kMostTokens = 1024;
  const RowFormat& row = task.table.row;
  return row.bits() == 0 && row.dtype == task.dtype && isFloating(row.dtype) &&
         row.bytes() % kVectorBytes == 0 && task.indices.count <= kMostTokens;
}

void pushEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                   Stream stream) {
  const uint32_t threads = Strips::of(task, 1).count * kWarp;
  const int batch = sparedBlocks(group, threads) == 0 ? kLongBatch : 1;
  const Strips strips = Strips::of(task, batch);
  launch(batch == 1 ? pushEmbeddingKernel<1> : pushEmbeddingKernel<kLongBatch>,
         spreadLaunch(group, strips.count * kWarp, stream, 1), group, call, task, strips);
}

void loadPushEmbedding() {
  preload(pushEmbeddingKernel<1>);
  preload(pushEmbeddingKernel<kLongBatch>);
}

}  // namespace car
