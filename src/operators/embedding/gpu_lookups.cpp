// Lookups on a GPU. Over the heaps, one kernel for each chunk does a lookup and its exchange. The
// staged forms, which have the same bits, serve NCCL, float64 and a group of one.

#include "compute/cuda_compute.h"
#include "exchange/control_kernels.h"
#include "format/hash.h"
#include "operators/allreduce/allreduce.h"
#include "operators/embedding/lookup_kernels.h"
#include "operators/embedding/staged_lookups.h"
#include "operators/gpu_call.h"

namespace car {
namespace {

uint64_t scrambled(uint64_t number) {
  return mix(mix(mix(mix(number, 1), kMixMultiplier), kMixMultiplier), kMixMultiplier);
}

// Shards tile a table exactly if each one's end is another's beginning, apart from the table's own
// ends. Then the hashes of the inner boundaries cancel out, and otherwise they almost never do.
TilingChecksum tilingChecksumOf(std::span<const Table> tables) {
  TilingChecksum checksum{0, 0};
  for (uint64_t number = 1; const Table& table : tables) {
    const uint64_t salt = scrambled(number++);
    checksum.term += scrambled(salt + table.end) - scrambled(salt + table.begin);
    checksum.whole += scrambled(salt + table.rows) - scrambled(salt);
  }
  return {checksum.term & TilingChecksum::kMask, checksum.whole & TilingChecksum::kMask};
}

// Returns the elements as a dense array. If that takes a copy, `keep` owns it.
Numbers numbersOf(const Elements& elements, const MemoryAccess& memory, Stream stream,
                  Borrowed& keep) {
  CudaCompute compute(stream);
  keep = flattened(elements.layout(), compute, memory);
  return {keep.get(), elements.size(), elements.layout().dtype};
}

// The work that both lookups do around their own kernels.
class GpuLookup {
 public:
  GpuLookup(const GpuCall& on, std::span<const Table> tables, const Layout& output)
      : on_(on), output_(output), tiling_(tilingChecksumOf(tables)) {
    // A group of one can check its tiling on the host.
    if (on.group.worldSize == 1) {
      std::vector<Extent> extents;
      for (const Table& table : tables) {
        extents.push_back({table.begin, table.end, 0});
      }
      checkedTilings(tables, extents);
    }
  }

  bool canFuse() const {
    return on_.route != Route::kNccl && on_.group.worldSize > 1 && output_.count > 0;
  }

  // A call's only kernel poisons the output if it fails. With several, an extra kernel does that.
  template <class QueueKernel>
  void queueFused(int64_t kernels, const QueueKernel& queueKernel) const {
    const Piece poisoned = kernels > 1 ? Piece{} : Piece{output_.data, output_.bytes()};
    on_.awaitPeersInBackground();
    for (int64_t kernel = 0; kernel < kernels; ++kernel) {
      queueKernel(LookupCall{on_.signature, tiling_, poisoned}, kernel);
    }
    if (kernels > 1) {
      on_.poisonIfFailed(output_);
    }
  }

  // The ranks compare their checksums after the steps of `body`.
  template <class Body>
  void queueStaged(const Body& body) const {
    IndexChecksum* checksums = on_.resources.checksums;
    on_.inSteps([&] { on_.poisonIfFailed(output_); },
                [&](const Steps& steps) {
                  body(steps);
                  if (steps.worldSize > 1) {
                    setWord(&checksums[steps.rank].term, tiling_.term, on_.stream);
                    steps.allGather(checksums, sizeof(IndexChecksum));
                    compareChecksums(on_.group, checksums, tiling_.whole, Cause::kBadTiling,
                                     on_.stream);
                  }
                });
  }

 private:
  const GpuCall& on_;
  const Layout& output_;
  TilingChecksum tiling_;
};

class GpuPooling final : public Pooling {
 public:
  GpuPooling(const GpuCall& on, const BagTask& task, DType sumType)
      : on_(on), task_(task), sumType_(sumType) {}

  void pool(const Sums& sums) override {
    poolBags(on_.group, task_, sums, on_.resources.checksums + on_.group.rank, nullptr, on_.stream);
  }

  void finish(const std::byte* sums, int64_t first, int64_t count) override {
    finishBags(task_, sums, sumType_, first, count, on_.stream);
  }

 private:
  const GpuCall& on_;
  const BagTask& task_;
  DType sumType_;
};

// Returns the GPU's copy of the tables, if they are too many for the task itself.
Borrowed addTables(BagTask& task, std::span<const Table> tables, const MemoryAccess& memory,
                   Stream stream) {
  std::vector<PooledTable> pooled;
  for (const Table& table : tables) {
    pooled.push_back(PooledTable::of(table, task.width, task.units));
    task.width += table.row.dim;
    task.units += divideUp<int64_t>(table.row.dim, kUnitColumns);
  }
  task.tableCount = static_cast<int>(tables.size());
  if (task.tableCount <= SomeTables::kCount) {
    std::ranges::copy(pooled, task.tables.at);
    return nullptr;
  }
  Borrowed copy = memory.borrow(pooled.size() * sizeof(PooledTable));
  auto* onGpu = reinterpret_cast<PooledTable*>(copy.get());
  uploadTables(pooled.data(), task.tableCount, onGpu, stream);
  task.manyTables = onGpu;
  return copy;
}

}  // namespace

BagTask taskOf(const EmbeddingBags& call, const MemoryAccess& memory, Stream stream,
               std::array<Borrowed, 4>& copies) {
  const Bags& bags = call.bags;
  BagTask task{};
  task.indices = numbersOf(bags.indices, memory, stream, copies[0]);
  task.offsets = numbersOf(bags.offsets, memory, stream, copies[1]);
  task.weights = bags.weights ? numbersOf(*bags.weights, memory, stream, copies[2]) : Numbers{};
  task.batch = bags.batch;
  task.padding = bags.padding.value_or(-1);
  task.mode = call.mode;
  task.outOfRange = call.outOfRange;
  task.dtype = call.output.dtype;
  task.output = call.output.data;
  copies[3] = addTables(task, call.tables, memory, stream);
  return task;
}

void Embedding::queueOnGpu(const GpuCall& on) const {
  const GpuLookup lookup(on, {&table, 1}, output);
  Borrowed copy;
  EmbeddingTask task{table,
                     numbersOf(indices, on.memory, on.stream, copy),
                     outOfRange,
                     output.data,
                     output.dtype,
                     Segments::of(table.row),
                     0,
                     0,
                     0};
  const int64_t segments = task.indices.count * task.segments.inRow;
  const int64_t inChunk =
      uint32_t{kChunkBytes / kVectorBytes} / std::max(task.segments.vectors, 1U);
  const int64_t chunks = divideUp(segments, inChunk);
  const auto selectChunk = [&](int64_t chunk) {
    task.firstToken = chunk * inChunk / task.segments.inRow;
    task.firstSegment = chunk * inChunk % task.segments.inRow;
    task.count = std::min(inChunk, segments - (chunk * inChunk));
  };
  if (lookup.canFuse()) {
    lookup.queueFused(chunks, [&](const LookupCall& call, int64_t chunk) {
      selectChunk(chunk);
      const Topology& topology = on.resources.topology;
      const bool pushed = chunks == 1 && canPush(task) && topology.hasBlockForHeaders() &&
                          output.bytes() <= rowsPushedUpTo(topology);
      (pushed ? pushEmbedding : flaggedEmbedding)(on.group, call, task, on.stream);
    });
    return;
  }
  // No rank knows how many rows a peer has, without a wait that a graph cannot hold. So all ranks
  // send all segments, with zeros in those that are not theirs, and add them up as integers.
  lookup.queueStaged([&](const Steps& steps) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      selectChunk(chunk);
      const auto words = static_cast<int64_t>(task.wireBytes() / sizeof(int32_t));
      packRows(on.group, task, steps.scratch.bias, on.resources.checksums + steps.rank, on.stream);
      allreduceInSteps(steps, steps.scratch.bias, {.count = words, .dtype = DType::kInt32});
      unpackRows(task, steps.scratch.bias, on.stream);
    }
  });
}

void EmbeddingBags::queueOnGpu(const GpuCall& on) const {
  const GpuLookup lookup(on, tables, output);
  std::array<Borrowed, 4> copies;
  const BagTask task = taskOf(*this, on.memory, on.stream, copies);
  // Sums of float64 would not fit in the fused kernel's registers.
  if (lookup.canFuse() && sumType() == DType::kFloat32) {
    const int64_t step = BagChunk::limit(codec, scatter, on.group.worldSize);
    lookup.queueFused(divideUp(output.count, step), [&](const LookupCall& call, int64_t kernel) {
      const BagChunk chunk{kernel * step, std::min(step, output.count - (kernel * step)), scatter};
      streamedBags(on.group, call, task, chunk, codec, on.stream);
    });
    return;
  }
  GpuPooling pooling(on, task, sumType());
  lookup.queueStaged([&](const Steps& steps) { sumBags(*this, pooling, steps); });
}

}  // namespace car
