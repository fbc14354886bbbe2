// Lookups in host memory. Each opens with an exchange of the shards' extents, and throws
// std::invalid_argument on all ranks if those leave a gap or overlap.

#include <algorithm>
#include <utility>

#include "operators/embedding/cpu_tables.h"
#include "operators/embedding/staged_lookups.h"

namespace car {
namespace {

// Rows travel in batches of about this size, which stay in the cache.
constexpr size_t kBatchBytes = 512 * kKiB;

std::vector<Tiling> agreeOnTilings(std::span<const Table> tables, const Steps& steps) {
  std::vector<Extent> all(tables.size() * steps.worldSize);
  for (size_t place = tables.size() * steps.rank; const Table& table : tables) {
    all[place++] = {table.begin, table.end, steps.rank};
  }
  steps.allGather(all.data(), tables.size() * sizeof(Extent));
  return checkedTilings(tables, all);
}

class CpuPooling final : public Pooling {
 public:
  explicit CpuPooling(const EmbeddingBags& call) : call_(call) {}

  void pool(const Sums& sums) override {
    int64_t column = 0;
    for (int64_t number = 0; const Table& table : call_.tables) {
      poolOwnRows(level_, table, number++, call_.bags, sums, column);
      column += table.row.dim;
    }
  }

  void finish(const std::byte* sums, int64_t first, int64_t count) override {
    const DType wide = call_.sumType();
    const DType dtype = call_.output.dtype;
    std::byte* to = call_.output.data;
    if (call_.mode == BagMode::kSum) {
      divideAndRound(level_, wide, sums, call_.output.count, 1, dtype, to);
      return;
    }
    for (int64_t sample = first; sample < first + count; ++sample) {
      int64_t bag = sample;
      for (const Table& table : call_.tables) {
        const int64_t size = std::max<int64_t>(call_.bags.sizeOf(bag), 1);
        divideAndRound(level_, wide, sums, table.row.dim, size, dtype, to);
        sums += table.row.dim * elementBytes(wide);
        to += table.row.dim * elementBytes(dtype);
        bag += call_.bags.batch;
      }
    }
  }

 private:
  const EmbeddingBags& call_;
  VectorLevel level_ = bestVectorLevel();
};

}  // namespace

// Each row's owner sends it as it is stored, and every rank unpacks it.
void Embedding::runOnCpu(const CpuCall& on) const {
  const Tiling tiling = agreeOnTilings({&table, 1}, on)[0];
  const size_t rowBytes = table.row.bytes();
  const int64_t total = output.count == 0 ? 0 : indices.size();
  const auto batch =
      std::min(total, static_cast<int64_t>(divideUp(kBatchBytes, std::max<size_t>(rowBytes, 1))));
  const auto packed = std::make_unique_for_overwrite<std::byte[]>(batch * rowBytes);
  // Calls `body(place in the batch, index, owner)` for the indices that are in the table.
  const auto forEachRow = [&](int64_t first, int64_t count, const auto& body) {
    for (int64_t i = 0; i < count; ++i) {
      if (const int64_t index = indices[first + i]; table.contains(index)) {
        body(i, index, std::ranges::upper_bound(tiling, index, {}, &Extent::end)->rank);
      }
    }
  };
  for (int64_t first = 0; first < total; first += batch) {
    const int64_t count = std::min(batch, total - first);
    std::vector<size_t> sizes(on.worldSize);
    forEachRow(first, count,
               [&](int64_t /*i*/, int64_t /*index*/, int64_t owner) { sizes[owner] += rowBytes; });
    const std::vector<Piece> parts = Steps::consecutive(packed.get(), sizes);
    std::vector<Piece> unused = parts;
    std::vector<const std::byte*> rows(count);
    forEachRow(first, count, [&](int64_t i, int64_t index, int64_t owner) {
      if (owner == on.rank) {
        copyRow(table, index, unused[owner].data);
      }
      rows[i] = std::exchange(unused[owner].data, unused[owner].data + rowBytes);
    });
    on.allGather(parts);
    unpackRows(bestVectorLevel(), table.row, rows, output.dtype,
               output.data + (first * table.row.dim * elementBytes(output.dtype)));
  }
}

void EmbeddingBags::poolOnCpu() const {
  if (output.count > 0) {
    CpuPooling(*this).pool(sumsInOutput());
  }
}

void EmbeddingBags::runOnCpu(const CpuCall& on) const {
  agreeOnTilings(tables, on);
  CpuPooling pooling(*this);
  sumBags(*this, pooling, on);
}

}  // namespace car
