// A plain lookup by pushing, for a few floating rows: one crossing of the link, and no barrier.
//
// 1. A row's owner writes it to its own output, and to the row's place in every peer's slots.
// 2. The others poll that place, copy the row to their output, and empty the place again. They need
//    not know who the owner is.
// Block 0 meanwhile exchanges the headers, and so ends the wait for a row that no rank will send.

#include "compute/divisor.cuh"
#include "compute/segments.cuh"
#include "exchange/inspection.cuh"
#include "fused/instances.cuh"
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
  __syncwarp();
  admitNextKernel();
  checkTiling(step, group, call.tiling, share);
}

// A row is cut into strips of `batch` vectors for each thread of a warp.
struct Strips {
  static Strips of(const EmbeddingTask& task, uint32_t batch) {
    const auto vectors = static_cast<uint32_t>(task.table.row.bytes() / kVectorBytes);
    const uint32_t inRow = divideUp(vectors, batch * kWarp);
    return {vectors, inRow, static_cast<uint32_t>(task.indices.count * inRow),
            Divisor<uint64_t>(inRow)};
  }

  uint32_t vectorsInRow;
  uint32_t inRow;
  uint32_t count;
  /// Wide enough for all rows that fit in the slots.
  Divisor<uint64_t> byInRow;
};

template <int kCapacity>
constexpr int kLongBatch = kCapacity < kMaxPeers ? 8 : 4;

// The hot case is a plain one: the table's rows are dense and aligned, and the grid has a thread
// for each vector. Ranks need not agree on that, since a vector's slot is the same either way.
template <int kCapacity, bool kPlain>
constexpr int kBatchOf = kPlain ? 1 : kLongBatch<kCapacity>;

// One thread's share of a strip.
template <int kCapacity, bool kPlain>
class Strip {
  static constexpr int kBatch = kBatchOf<kCapacity, kPlain>;

 public:
  using Values = Run<Vector, kBatch>;

  __device__ Strip(const EmbeddingTask& task, const Strips& strips, uint32_t number)
      : Strip(task, strips, number, strips.byInRow.divide(number)) {}

  __device__ Values load(const Table& table) const {
    Values values{};
    const bool owned = table.owns(index_);
    const auto* from = reinterpret_cast<const Vector*>(table.rowAt(index_)) + inRow_;
    if (kPlain || (isAligned(from) && !table.isStrided())) [[likely]] {
      forEach(
          [&](int k, bool exists) { values[k] = loadNowIf(exists && owned, from + (k * kWarp)); });
    } else if (owned) {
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
    for (int turn = 0; turn < kCapacity - 1; ++turn) {
      Vector* to = inSlots<kCapacity>(group.peerHeaps[turn], step, first_);
      forEach([&](int k, bool exists) {
        storeRelaxedIf(exists && hasPeerAt<kCapacity>(group, turn), to + (k * kWarp), values[k]);
      });
    }
    store(task, values);
  }

  /// Also empties the slots.
  __device__ void receive(Step& step, const Group& group, const EmbeddingTask& task) const {
    if (task.table.owns(index_)) {
      return;
    }
    const bool sent = task.table.contains(index_);
    Vector* from = inSlots<kCapacity>(group.ownHeap, step, first_);
    Values values;
    step.stall(Point::kRead);
    receivePushed(step, [&](const auto& body) {
      forEach([&](int k, bool exists) {
        body(values[k], {sent && exists, kSomePeer, from + (k * kWarp), {}});
      });
    });
    store(task, sent ? values : filledWith<kBatch>(missingRow(task)));
  }

 private:
  __device__ Strip(const EmbeddingTask& task, const Strips& strips, uint32_t number, uint32_t token)
      : index_(task.indices[token]),
        inRow_(((number - (token * strips.inRow)) * kBatch * kWarp) + laneInWarp()),
        first_((token * strips.vectorsInRow) + inRow_),
        left_(static_cast<int>(strips.vectorsInRow - inRow_)) {}

  template <class Body>
  __device__ __forceinline__ void forEach(const Body& body) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      body(k, k * kWarp < left_);
    }
  }

  __device__ void store(const EmbeddingTask& task, const Values& values) const {
    forEach([&](int k, bool exists) {
      storeNowIf(exists, reinterpret_cast<Vector*>(task.output) + first_ + (k * kWarp), values[k]);
    });
  }

  int64_t index_;
  uint32_t inRow_;
  /// In the output.
  uint32_t first_;
  int left_;
};

template <int kCapacity, bool kPlain>
__global__ __launch_bounds__(kMaxThreads, kPlain ? 2 : 1) void pushEmbeddingKernel(
    const __grid_constant__ Group group, const __grid_constant__ LookupCall call,
    const __grid_constant__ EmbeddingTask task, const __grid_constant__ Strips strips) {
  const LocalSpan output(call.output.data, static_cast<uint32_t>(call.output.bytes));
  const uint32_t warps = (threadsInGrid() - blockDim.x) / kWarp;
  const uint32_t warp = (threadInGrid() - blockDim.x) / kWarp;
  const auto forEachLaterStrip = [&](const auto& body) {
    for (uint32_t number = warp + warps; !kPlain && number < strips.count; number += warps) {
      body(Strip<kCapacity, kPlain>(task, strips, number));
    }
  };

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
  const Strip<kCapacity, kPlain> first(task, strips, min(warp, strips.count - 1));
  Step step(group);
  const auto values = first.load(task.table);
  if (warp < strips.count) {
    // All sends come first, so that no peer waits for a row while its owner waits for another.
    first.send(step, group, task, values);
    forEachLaterStrip(
        [&](const auto& strip) { strip.send(step, group, task, strip.load(task.table)); });
    first.receive(step, group, task);
    forEachLaterStrip([&](const auto& strip) { strip.receive(step, group, task); });
  }
  step.finish(output, task.dtype);
}

struct Instance {
  template <bool kPlain>
  static Instance of(int worldSize) {
    return withCapacity(worldSize, []<int kCapacity>(Capacity<kCapacity> /*room*/) {
      return Instance{pushEmbeddingKernel<kCapacity, kPlain>, kBatchOf<kCapacity, kPlain>};
    });
  }

  void (*kernel)(Group, LookupCall, EmbeddingTask, Strips);
  uint32_t batch;
};

bool isPlain(const Group& group, const EmbeddingTask& task) {
  const Table& table = task.table;
  return !table.isStrided() &&
         (reinterpret_cast<uintptr_t>(table.data) | table.rowStride) % kVectorBytes == 0 &&
         sparedBlocks(group, Strips::of(task, 1).count * kWarp) > 0;
}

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
  const Instance instance = isPlain(group, task) ? Instance::of<true>(group.worldSize)
                                                 : Instance::of<false>(group.worldSize);
  const Strips strips = Strips::of(task, instance.batch);
  launch(instance.kernel, spreadLaunch(group, strips.count * kWarp, stream, 1), group, call, task,
         strips);
}

void loadPushEmbedding(int worldSize) {
  preload(Instance::of<true>(worldSize).kernel);
  preload(Instance::of<false>(worldSize).kernel);
}

}  // namespace car
