#include "collective/lookups.h"

#include <memory>
#include <stdexcept>
#include <utility>

#include "compute/cpu_tables.h"
#include "format/text.h"

namespace car {
namespace {

// Rows travel in batches of about this size, which stay in the cache.
constexpr size_t kBatchBytes = 512 * kKiB;

struct Extent {
  int64_t begin;
  int64_t end;
  int64_t rank;
};

// Those of the shards that have rows, in order.
using Tiling = std::vector<Extent>;

void checkTiling(const Tiling& tiling, int64_t rows, const std::string& table) {
  const auto refuse = [&](const auto&... problem) {
    throw std::invalid_argument(concat("the shards of ", table, " ", problem...,
                                       "; check each rank's row_offset and its shard's length"));
  };
  Extent last{0, 0, 0};
  for (const Extent& next : tiling) {
    if (next.begin > last.end) {
      refuse("leave a gap: no rank has rows ", last.end, " to ", next.begin - 1);
    }
    if (next.begin < last.end) {
      refuse("overlap: ranks ", last.rank, " and ", next.rank, " both have row ", next.begin);
    }
    last = next;
  }
  if (last.end < rows) {
    refuse("leave a gap: no rank has rows ", last.end, " to ", rows - 1);
  }
}

std::vector<Tiling> agreeOnTilings(std::span<const Table> tables, Steps& steps) {
  std::vector<Extent> own;
  for (const Table& table : tables) {
    own.push_back({table.begin, table.end, steps.rank()});
  }
  const std::vector<Extent> all = steps.gatherValues(own);
  std::vector<Tiling> tilings(tables.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].begin < all[i].end) {
      tilings[i % tables.size()].push_back(all[i]);
    }
  }
  for (size_t i = 0; i < tables.size(); ++i) {
    std::ranges::sort(tilings[i], {},
                      [](const Extent& each) { return std::pair(each.begin, each.rank); });
    checkTiling(tilings[i], tables[i].rows,
                tables.size() == 1 ? "the table" : "table " + std::to_string(i));
  }
  return tilings;
}

// Gives the `count` samples from `first` on their means, and the output's dtype.
void finish(const EmbeddingBags& call, const Sums& sums, int64_t first, int64_t count) {
  const VectorLevel level = bestVectorLevel();
  const DType dtype = call.output.dtype;
  const std::byte* from = sums.data + (first * sums.width * elementBytes(sums.dtype));
  std::byte* to = call.output.data;
  if (call.mode == BagMode::kSum) {
    if (from != to) {
      divideAndRound(level, sums.dtype, from, count * sums.width, 1, dtype, to);
    }
    return;
  }
  for (int64_t sample = first; sample < first + count; ++sample) {
    int64_t bag = sample;
    for (const Table& table : call.tables) {
      const int64_t size = std::max<int64_t>(call.bags.sizeOf(bag), 1);
      divideAndRound(level, sums.dtype, from, table.row.dim, size, dtype, to);
      from += table.row.dim * elementBytes(sums.dtype);
      to += table.row.dim * elementBytes(dtype);
      bag += call.bags.batch;
    }
  }
}

}  // namespace

void lookUp(const Embedding& call, Steps& steps) {
  const Table& table = call.table;
  const Tiling tiling = agreeOnTilings({&table, 1}, steps)[0];
  const size_t rowBytes = table.row.bytes();
  const int64_t total = call.output.count == 0 ? 0 : call.indices.size();
  const auto batch =
      std::min(total, static_cast<int64_t>(divideUp(kBatchBytes, std::max<size_t>(rowBytes, 1))));
  const auto packed = std::make_unique_for_overwrite<std::byte[]>(batch * rowBytes);
  // Calls `body(place in the batch, index, owner)` for the indices that are in the table.
  const auto forEachRow = [&](int64_t first, int64_t count, const auto& body) {
    for (int64_t i = 0; i < count; ++i) {
      if (const int64_t index = call.indices[first + i]; table.contains(index)) {
        body(i, index, std::ranges::upper_bound(tiling, index, {}, &Extent::end)->rank);
      }
    }
  };
  for (int64_t first = 0; first < total; first += batch) {
    const int64_t count = std::min(batch, total - first);
    std::vector<size_t> sizes(steps.worldSize());
    forEachRow(first, count,
               [&](int64_t /*i*/, int64_t /*index*/, int64_t owner) { sizes[owner] += rowBytes; });
    const std::vector<Piece> parts = Steps::consecutive(packed.get(), sizes);
    std::vector<Piece> unused = parts;
    std::vector<const std::byte*> rows(count);
    forEachRow(first, count, [&](int64_t i, int64_t index, int64_t owner) {
      if (owner == steps.rank()) {
        copyRow(table, index, unused[owner].data);
      }
      rows[i] = std::exchange(unused[owner].data, unused[owner].data + rowBytes);
    });
    steps.allGather(parts);
    unpackRows(bestVectorLevel(), table.row, rows, call.output.dtype,
               call.output.data + (first * table.row.dim * elementBytes(call.output.dtype)));
  }
}

void lookUp(const EmbeddingBags& call, Steps& steps) {
  agreeOnTilings(call.tables, steps);
  if (call.output.count == 0) {
    return;
  }
  Sums sums{call.output.data, DType::kFloat32, 0};
  for (const Table& table : call.tables) {
    sums.dtype = table.row.dtype == DType::kFloat64 ? DType::kFloat64 : sums.dtype;
    sums.width += table.row.dim;
  }
  const int64_t batch = call.bags.batch;
  std::unique_ptr<std::byte[]> apart;
  if (call.scatter || sums.dtype != call.output.dtype) {
    apart =
        std::make_unique_for_overwrite<std::byte[]>(batch * sums.width * elementBytes(sums.dtype));
    sums.data = apart.get();
  }
  int64_t column = 0;
  for (int64_t number = 0; const Table& table : call.tables) {
    poolOwnRows(bestVectorLevel(), table, number++, call.bags, sums, column);
    column += table.row.dim;
  }
  if (call.scatter) {
    const int64_t share = batch / steps.worldSize();
    steps.reduceScatter(sums.data, share * sums.width, sums.dtype, call.codec);
    finish(call, sums, steps.rank() * share, share);
  } else {
    steps.allreduce(sums.data, batch * sums.width, sums.dtype, ReduceOp::kSum, call.codec);
    finish(call, sums, 0, batch);
  }
}

}  // namespace car
