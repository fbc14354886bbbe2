// A plain lookup by pushing, for a few floating rows: one crossing of the link, and no barrier.
//
// 1. A row's owner writes it to its own output, and to the row's place in every peer's slots.
// 2. The others poll that place, copy the row to their output, and empty the place again. They need
//    not know who the owner is.
// Block 0 meanwhile exchanges the headers, and so ends the wait for a row that no rank will send.

#include "algorithms/grids.cuh"
#include "compute/divisor.cuh"
#include "operators/embedding/index_checks.cuh"
#include "operators/embedding/segments.cuh"

namespace car {
namespace {

// One warp calls this. The indices' digest and the tiling checksum's term travel in the header.
__device__ void compareCalls(Step& step, const Group& group, const LookupCall& call,
                             const EmbeddingTask& task, int64_t firstIndex) {
  constexpr int kBatch = 8;
  const auto tokens = static_cast<uint32_t>(task.indices.count);
  Signature ours = call.signature;
  IndexChecker checker(group);
  const auto check = [&](uint32_t token, int64_t index) {
    if (token < tokens) {
      checkIndex(task, token, index, checker);
    }
  };
  check(threadIdx.x, firstIndex);
  for (uint32_t first = kWarp + threadIdx.x; first < tokens; first += kBatch * kWarp) {
    int64_t indices[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      indices[k] = task.indices[min(first + (k * kWarp), tokens - 1)];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      check(first + (k * kWarp), indices[k]);
    }
  }
  ours.addToDigest(checker.takeDigest());
  const ChecksumTerm theirs = HeaderExchange<ChecksumTerm>(step, ours).exchange({call.tiling.term});
  __syncwarp();
  pdlLaunchDependents();
  checkTiling(step, call.tiling, theirs.term);
}

// A row is cut into pieces, which have `batch` vectors for each thread of a warp.
struct RowPieces {
  static RowPieces of(const EmbeddingTask& task, uint32_t batch) {
    const auto vectors = static_cast<uint32_t>(task.table.row.bytes() / kVectorBytes);
    const uint32_t inRow = divideUp(vectors, batch * kWarp);
    return {vectors, inRow, static_cast<uint32_t>(task.indices.count * inRow),
            Divisor<uint64_t>(inRow)};
  }

  uint32_t vectorsInRow;
  uint32_t inRow;
  uint32_t count;
  /// A word of 64 bits keeps the division exact for all rows that fit in the slots.
  Divisor<uint64_t> byInRow;
};

// The hot case is a plain one: the table's rows are dense and aligned, and the grid has a thread
// for each vector. Ranks need not agree on that, since a vector's slot is the same either way.
template <int kCapacity, bool kPlain>
constexpr int kBatchOf = kPlain ? 1 : fitted::lookupBatch(kCapacity);

// One thread's vectors of a row piece.
template <int kCapacity, bool kPlain>
class RowPiece {
  static constexpr int kBatch = kBatchOf<kCapacity, kPlain>;

 public:
  using Values = std::array<Vector, kBatch>;

  __device__ RowPiece(const EmbeddingTask& task, const RowPieces& pieces, uint32_t number)
      : RowPiece(task, pieces, number, pieces.byInRow.divide(number)) {}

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

  __device__ void send(Step& step, const EmbeddingTask& task, Values values) const {
    if (!task.table.owns(index_) || !step.ok()) {
      return;
    }
    step.stall(Point::kSend);
    forEach([&](int k, bool exists) {
      values[k] = neverEmpty(values[k]);
      PushSlots<kCapacity>(step).sendToAll(exists, first_, values[k], k * kWarp);
    });
    store(task, values);
  }

  /// Waits for a piece that a peer owns, stores it, and empties its slots.
  __device__ void receive(Step& step, const EmbeddingTask& task) const {
    if (task.table.owns(index_)) {
      return;
    }
    const bool sent = task.table.contains(index_);
    const PushSlots<kCapacity> slots(step);
    Values values;
    step.stall(Point::kRead);
    slots.receive([&](const auto& body) {
      forEach([&](int k, bool exists) {
        body(values[k], {sent && exists, kSomePeer, slots.own(first_) + (k * kWarp), {}});
      });
    });
    store(task, sent ? values : filledWith<kBatch>(missingRow(task)));
  }

 private:
  __device__ RowPiece(const EmbeddingTask& task, const RowPieces& pieces, uint32_t number,
                      uint32_t token)
      : index_(task.indices[token]),
        inRow_(((number - (token * pieces.inRow)) * kBatch * kWarp) + laneInWarp()),
        first_((token * pieces.vectorsInRow) + inRow_),
        left_(static_cast<int>(pieces.vectorsInRow - inRow_)) {}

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
  /// The thread's first vector has this index in the output and in the slots.
  uint32_t first_;
  int left_;
};

template <int kCapacity, bool kPlain>
__global__ __launch_bounds__(kMaxThreads, kPlain ? 2 : 1) void pushEmbeddingKernel(
    CAR_PARAMETER Group group, CAR_PARAMETER LookupCall call, CAR_PARAMETER EmbeddingTask task,
    CAR_PARAMETER RowPieces pieces) {
  const uint32_t warps = (threadsInGrid() - blockDim.x) / kWarp;
  const uint32_t warp = (threadInGrid() - blockDim.x) / kWarp;
  const auto forEachLaterPiece = [&](const auto& body) {
    for (uint32_t number = warp + warps; !kPlain && number < pieces.count; number += warps) {
      body(RowPiece<kCapacity, kPlain>(task, pieces, number));
    }
  };

  pdlWait(group, call, task, pieces);
  // The first loads come before the step, so that the loads of both overlap.
  if (blockIdx.x == 0) {
    const int64_t index = task.indices[std::min<int64_t>(threadIdx.x, task.indices.count - 1)];
    Step step(group);
    if (threadIdx.x < kWarp) {
      compareCalls(step, group, call, task, index);
    }
    step.finish(poisonOf(call, task.dtype));
    return;
  }
  const RowPiece<kCapacity, kPlain> first(task, pieces, min(warp, pieces.count - 1));
  Step step(group);
  const auto values = first.load(task.table);
  if (warp < pieces.count) {
    // All sends come first, so that no peer waits for a row while its owner waits for another.
    first.send(step, task, values);
    forEachLaterPiece([&](const auto& piece) { piece.send(step, task, piece.load(task.table)); });
    first.receive(step, task);
    forEachLaterPiece([&](const auto& piece) { piece.receive(step, task); });
  }
  step.finish(poisonOf(call, task.dtype));
}

bool isPlain(const Group& group, const EmbeddingTask& task) {
  const Table& table = task.table;
  return !table.isStrided() &&
         (reinterpret_cast<uintptr_t>(table.data) | table.rowStride) % kVectorBytes == 0 &&
         headerBlocksFor(group, RowPieces::of(task, 1).count * kWarp) > 0;
}

}  // namespace

// Only floating data can spare a bit pattern for an empty slot, and one block reads all indices.
bool canPush(const EmbeddingTask& task) {
  constexpr int64_t kMostTokens = 1024;
  const RowFormat& row = task.table.row;
  return row.bits() == 0 && row.dtype == task.dtype && isFloating(row.dtype) &&
         row.bytes() % kVectorBytes == 0 && task.indices.count <= kMostTokens;
}

void pushEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                   Stream stream) {
  withCapacity(group.worldSize, [&]<int kCapacity>() {
    const auto instance = [&]<bool kPlain>(std::bool_constant<kPlain> /*plain*/) {
      const RowPieces pieces = RowPieces::of(task, kBatchOf<kCapacity, kPlain>);
      launch<pushEmbeddingKernel<kCapacity, kPlain>, kCapacity>(
          spreadLaunch(group, pieces.count * kWarp, stream, 1), group, call, task, pieces);
    };
    isPlain(group, task) ? instance(std::true_type{}) : instance(std::false_type{});
  });
}

}  // namespace car
