// The pooled exchanges on a GPU. All ranks take the fused kernel or none does, so a rank whose
// tensors do not suit it copies them.

#include "operators/batches/gpu_steps.cuh"
#include "operators/batches/pooled_kernels.h"
#include "operators/batches/staged_pooled.h"
#include "operators/embedding/lookup_kernels.h"

namespace car {
namespace {

// Builds a kernel's task, and holds what that has borrowed.
class TaskBuilder {
 public:
  TaskBuilder(const PooledExchange& pooled, const GpuCall& on)
      : pooled_(pooled),
        steps_(on),
        inVector_(static_cast<int64_t>(kVectorBytes / elementBytes(pooled.exchange.spec().dtype))) {
    const MoveSpec& spec = pooled.exchange.spec();
    task.signature = on.signature;
    task.codec = spec.codec;
    task.wireType = spec.dtype;
    task.longest = spec.longest;
  }

  // An owner's matrix has some rows for each rank.
  PartedMatrix byRows(std::byte* data, int64_t rowStride) const {
    PartedMatrix matrix{data, rowStride / inVector_, {}};
    for (int64_t peer = 0; peer < pooled_.owners.ranks(); ++peer) {
      matrix.parts[peer] = partOf(pooled_.owners.batches[peer], pooled_.rank);
      matrix.parts[peer].firstRow = pooled_.owners.firstSamples[peer];
    }
    return matrix;
  }

  // A batch's matrix has some columns for each owner. `runOf(shard)` returns where the shard's
  // columns start in it, and the `meanOf` of their run.
  template <class RunOf>
  PartedMatrix byColumns(std::byte* data, int64_t rowStride, const RunOf& runOf) {
    const Columns& columns = pooled_.columns;
    std::vector<Columns::Shard> shards = columns.shards;
    std::ranges::sort(shards, {}, &Columns::Shard::inPacked);
    PartedMatrix matrix{data, rowStride / inVector_, {}};
    std::vector<ColumnRun> runs;
    auto shard = shards.begin();
    for (int64_t owner = 0; owner < pooled_.owners.ranks(); ++owner) {
      MatrixPart& part = matrix.parts[owner] = partOf(pooled_.batch(), owner);
      part.firstRun = runs.size();
      for (; shard != shards.end() && shard->inPacked < columns.firstColumns[owner + 1]; ++shard) {
        const auto [column, meanOf] = runOf(*shard);
        const int64_t inPart = shard->inPacked - columns.firstColumns[owner];
        const ColumnRun run{static_cast<uint32_t>((inPart + shard->dim) / inVector_),
                            static_cast<int32_t>((column - inPart) / inVector_),
                            static_cast<int32_t>(meanOf)};
        if (inPart > 0 && runs.back().shift == run.shift && runs.back().meanOf == run.meanOf) {
          runs.pop_back();
        }
        runs.push_back(run);
      }
      if (runs.size() > part.firstRun) {
        part.lastRun = runs.back();
        runs.pop_back();
        part.earlierRuns = runs.size() - part.firstRun;
      }
    }
    if (runs.size() <= ColumnRuns::kCount) {
      std::ranges::copy(runs, task.runs.some);
    } else {
      manyRuns_ = steps_.upload(runs);
      task.runs.many = reinterpret_cast<const ColumnRun*>(manyRuns_.get());
    }
    return matrix;
  }

  // Returns an input's rows and their stride, which are those of a copy unless they are vectors.
  std::pair<std::byte*, int64_t> rowsOf(const TensorView& input) {
    const int64_t rowStride = input.strides.empty() ? input.sizes[1] : input.strides[0];
    if (reinterpret_cast<uintptr_t>(input.data) % kVectorBytes == 0 && rowStride % inVector_ == 0 &&
        (input.strides.empty() || input.strides[1] == 1)) {
      return {static_cast<std::byte*>(input.data), rowStride};
    }
    input_ = steps_.flat({input, "input"}, kVectorBytes);
    return {input_.get(), input.sizes[1]};
  }

  void receiveInto(const PartedMatrix& matrix, DType dtype, int64_t count) {
    task.received = matrix;
    task.receivedType = dtype;
    task.receivedBytes = count * elementBytes(dtype);
  }

  PooledTask task{};

 private:
  MatrixPart partOf(int64_t rows, int64_t owner) const {
    const auto vectors = static_cast<uint32_t>(pooled_.columns.widthOf(owner) / inVector_);
    return {.inverse = ((uint64_t{1} << 63) / std::max(vectors, 1U)) + 1,
            .rowVectors = vectors,
            .vectors = static_cast<uint32_t>(rows * vectors)};
  }

  const PooledExchange& pooled_;
  GpuSteps steps_;
  int64_t inVector_;
  Borrowed manyRuns_;
  Borrowed input_;
};

std::pair<int64_t, int64_t> inResult(const Columns::Shard& shard) {
  return {shard.inResult, ColumnRun::kSums};
}

std::pair<int64_t, int64_t> inPacked(const Columns::Shard& shard) {
  return {shard.inPacked, ColumnRun::kSums};
}

}  // namespace

void PooledAllToAll::queueOnGpu(const GpuCall& on) const {
  const GpuSteps steps(on);
  const bool isOnePush = pooled.exchange.method() == MoveMethod::kPushed &&
                         pooled.exchange.spec().codec == Codec::kNone && pooled.columns.isPacked();
  if (isOnePush || !pooled.canFuse()) {
    pooled::run(*this, steps);
    return;
  }
  TaskBuilder builder(pooled, on);
  const auto [from, stride] = builder.rowsOf(pooled.reverse ? result : owned);
  const TensorView& view = pooled.reverse ? owned : result;
  const Layout output(view, "output");
  const Borrowed room = output.isFlat(kVectorBytes) ? nullptr : steps.borrow(output.bytes());
  std::byte* to = room ? room.get() : output.data;
  builder.task.sent =
      pooled.reverse ? builder.byColumns(from, stride, inResult) : builder.byRows(from, stride);
  builder.receiveInto(pooled.reverse ? builder.byRows(to, view.sizes[1])
                                     : builder.byColumns(to, view.sizes[1], inResult),
                      output.dtype, output.count);
  on.awaitPeersInBackground();
  fusedPooled(on.group, builder.task, on.stream);
  if (room) {
    CudaCompute(on.stream).unpack(to, output, 0, output.count);
  }
}

void PooledLookup::queueOnGpu(const GpuCall& on) const {
  const GpuSteps steps(on);
  std::array<Borrowed, 4> copies;
  const auto taskFor = [&](const EmbeddingBags& bags) {
    return taskOf(bags, beforeSending(on.memory), on.stream, copies);
  };
  if (!pooled.canFuse()) {
    pooled::run(*this, steps, [&](const TensorView& sums, Finding* finding) {
      if (const EmbeddingBags bags = bagsInto(sums, on.resources.topology); bags.output.count > 0) {
        poolBags(on.group, taskFor(bags), bags.sumsInOutput(), nullptr, finding, on.stream);
      }
    });
    return;
  }
  // The sums are never stored, so any aligned address stands in for theirs.
  const std::array ownedShape = pooled.ownedShape();
  const BagTask bags = shards.empty()
                           ? BagTask{}
                           : taskFor(bagsInto({on.group.toSelf, DType::kFloat32, ownedShape},
                                              on.resources.topology));
  TaskBuilder builder(pooled, on);
  builder.task.sent = builder.byRows(nullptr, 0);
  // The sums of several owners for one column are added in their order, which takes a later step.
  const Columns& columns = pooled.columns;
  std::optional<pooled::Finish<GpuSteps>> finish;
  Borrowed ownLengths;
  if (columns.packedWidth() != columns.width || !output.isFlat(kVectorBytes)) {
    builder.receiveInto(
        builder.byColumns(finish.emplace(*this, steps).packed(), columns.packedWidth(), inPacked),
        DType::kFloat32, pooled.batch() * columns.packedWidth());
  } else {
    const auto runOf = [&](const Columns::Shard& shard) {
      return std::pair<int64_t, int64_t>(
          shard.inResult, areMeans[shard.feature] != 0 ? shard.feature : ColumnRun::kSums);
    };
    ownLengths = lengths ? steps.flat(*lengths) : nullptr;
    builder.receiveInto(builder.byColumns(output.data, columns.width, runOf), output.dtype,
                        output.count);
  }
  on.awaitPeersInBackground();
  fusedLookup(on.group, builder.task, bags,
              {ownLengths.get(), 0, lengths ? lengths->dtype : DType::kInt64}, pooled.batch(),
              on.stream);
  if (finish) {
    finish->run();
  }
}

}  // namespace car
