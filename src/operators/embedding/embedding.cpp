#include "operators/embedding/embedding.h"

#include "format/bad_index.h"
#include "format/codec.h"
#include "format/hash.h"
#include "operators/checks.h"

namespace car {
namespace {

void addTable(Digest& digest, const Table& table) {
  digest.add(table.row.format, table.row.dtype, table.row.dim, table.rows);
}

Table checkedTable(const Shard& shard) {
  const bool dense = shard.format == TableFormat::kDense;
  const RowFormat row{shard.format, dense ? shard.dtype : DType::kFloat32, embeddingDim(shard)};
  if (shard.rowOffset < 0 || shard.tableRows < 0) {
    refuse("row_offset and num_rows cannot be negative, and are ", shard.rowOffset, " and ",
           shard.tableRows);
  }
  if (shard.data == nullptr && shard.rows > 0 && shard.columns > 0) {
    refuse("shard has no data");
  }
  const auto width = static_cast<int64_t>(row.width());
  const int64_t begin = std::min(shard.rowOffset, shard.tableRows);
  return {.row = row,
          .data = static_cast<const std::byte*>(shard.data),
          .rowStride = shard.rowStride * width,
          .columnStride = shard.columnStride * width,
          .begin = begin,
          .end = begin + std::min(shard.rows, shard.tableRows - begin),
          .rows = shard.tableRows};
}

Layout checkedOutput(const TensorView& output, std::span<const int64_t> shape, DeviceType device) {
  const Layout layout(output, "output");
  if (!std::ranges::equal(output.sizes, shape) ||
      !layout.isFlat(device == DeviceType::kCpu ? 1 : kVectorBytes)) {
    refuse("output must be dense and aligned, with shape ", shapeOf(shape));
  }
  return layout;
}

void checkIndices(const Elements& indices, int64_t begin, int64_t end, const Table& table,
                  OutOfRange outOfRange, Digest& digest) {
  // A local copy of the digest stays in registers.
  Digest local = digest;
  indices.forEach(begin, end, [&](int64_t i, int64_t index) {
    if (outOfRange == OutOfRange::kError && !table.contains(index)) [[unlikely]] {
      throwBadIndex({BadIndex::About::kIndex, index, i, table.rows});
    }
    local.add(index);
  });
  digest = local;
}

void checkOffsets(const Bags& bags, Digest& digest) {
  for (int64_t i = 0, previous = 0; i < bags.offsets.size(); ++i) {
    const int64_t offset = bags.offsets[i];
    if (offset < previous || offset > (i == 0 ? 0 : bags.indices.size())) {
      throwBadIndex({BadIndex::About::kOffset, offset, i, bags.indices.size()});
    }
    digest.add(previous = offset);
  }
}

std::optional<Elements> checkedWeights(const TensorView& indices, const BagOptions& options) {
  if (!options.weights) {
    return std::nullopt;
  }
  if (options.mode != BagMode::kSum) {
    refuse("per_sample_weights is for mode 'sum', not '", name(options.mode), "'");
  }
  checkWeights(options.weights, indices, "per_sample_weights");
  return Elements(Layout(*options.weights, "per_sample_weights"));
}

std::optional<int64_t> checkedPadding(std::optional<int64_t> index, std::span<const Table> tables) {
  if (!index) {
    return std::nullopt;
  }
  const int64_t rows = tables[0].rows;
  if (tables.size() > 1 || *index < -rows || *index >= rows) {
    refuse("padding_idx is ", *index, "; it needs a single table, and must be within its ", rows,
           " rows");
  }
  return *index < 0 ? *index + rows : *index;
}

int64_t checkedBatch(int64_t offsets, int64_t tables, const BagOptions& options, int worldSize) {
  const int64_t bags = offsets - (options.includeLastOffset ? 1 : 0);
  if (bags < 0 || bags % tables != 0) {
    refuse("offsets has ", offsets, " entries; it needs as many bags for each of the ", tables,
           " tables", options.includeLastOffset ? ", and then the end of the last" : "");
  }
  if (options.scatter && bags / tables % worldSize != 0) {
    refuse("offsets has a batch of ", bags / tables, ", which cannot be scattered evenly over ",
           worldSize, " ranks; pad it with empty bags");
  }
  return bags / tables;
}

}  // namespace

int64_t embeddingDim(const Shard& shard) {
  if (shard.format > TableFormat::kTbe2 ||
      std::min({shard.rows, shard.columns, shard.rowStride, shard.columnStride}) < 0) {
    refuse("shard has an unknown format, or a negative size or stride");
  }
  RowFormat row{shard.format, shard.dtype, shard.columns};
  if (row.bits() > 0) {
    row.dim = (shard.columns - row.scaleBytes()) * (8 / row.bits());
  }
  if (row.scaleComesFirst() && !shard.embeddingDim) {
    refuse("embedding_dim is needed for format '", name(shard.format),
           "', whose rows may be padded");
  }
  const int64_t dim = shard.embeddingDim.value_or(row.dim);
  if (row.dim < 0 || dim < 0 || (row.scaleComesFirst() ? dim > row.dim : dim != row.dim)) {
    refuse("shard has rows of ", shard.columns, row.bits() > 0 ? " bytes" : " elements",
           ", which does not fit format '", name(shard.format), "'",
           shard.embeddingDim ? concat(" with embedding_dim ", dim) : "");
  }
  return dim;
}

Embedding checkedEmbedding(const Shard& shard, const TensorView& indices, const TensorView& output,
                           OutOfRange outOfRange, const Topology& topology) {
  const Table table = checkedTable(shard);
  if (output.dtype != table.row.dtype &&
      !(isFloating(output.dtype) && isFloating(table.row.dtype))) {
    refuse("out_dtype cannot be ", name(output.dtype), " for a table of ", name(table.row.dtype),
           "; only floating types convert");
  }
  std::vector shape(indices.sizes.begin(), indices.sizes.end());
  shape.push_back(table.row.dim);
  Embedding call{table, checkedIntegers(indices, "indices", true),
                 checkedOutput(output, shape, topology.device), outOfRange};
  Digest digest;
  addTable(digest, table);
  digest.add(outOfRange);
  if (topology.device == DeviceType::kCpu) {
    checkIndices(call.indices, 0, call.indices.size(), table, outOfRange, digest);
  }
  call.spec = {Operator::kEmbedding, call.output.count, output.dtype, {}, {}, digest.value()};
  return call;
}

EmbeddingBags checkedBags(std::span<const Shard> shards, const TensorView& indices,
                          const TensorView& offsets, const TensorView& output,
                          const BagOptions& options, const Topology& topology) {
  const int worldSize = topology.worldSize;
  if (shards.empty()) {
    refuse("shards is empty; pass at least one table");
  }
  if (!isFloating(output.dtype)) {
    refuse("bags need a floating shard and out_dtype, not ", name(output.dtype));
  }
  checkReduction(output.dtype, ReduceOp::kSum, options.codec);
  Digest digest;
  std::vector<Table> tables;
  int64_t width = 0;
  for (const Shard& shard : shards) {
    const Table& table = tables.emplace_back(checkedTable(shard));
    if (!isFloating(table.row.dtype)) {
      refuse("bags need a floating shard, not ", name(table.row.dtype));
    }
    addTable(digest, table);
    width += table.row.dim;
  }
  Bags bags{checkedIntegers(indices, "indices"), checkedIntegers(offsets, "offsets"),
            checkedWeights(indices, options), 0, checkedPadding(options.paddingIndex, tables)};
  bags.batch = checkedBatch(bags.offsets.size(), std::ssize(tables), options, worldSize);
  const Layout result = checkedOutput(
      output, std::array{bags.batch / (options.scatter ? worldSize : 1), width}, topology.device);
  digest.add(options.mode, options.outOfRange, options.scatter, bags.weights.has_value(),
             bags.padding.value_or(-1));
  if (topology.device == DeviceType::kCpu) {
    checkOffsets(bags, digest);
    for (int64_t bag = 0; const Table& table : tables) {
      checkIndices(bags.indices, bags.start(bag), bags.start(bag + bags.batch), table,
                   options.outOfRange, digest);
      bag += bags.batch;
    }
  }
  return {
      std::move(tables),
      bags,
      result,
      options.mode,
      options.outOfRange,
      unlessLossless(options.codec),
      options.scatter,
      {Operator::kEmbeddingBags, result.count, output.dtype, {}, options.codec, digest.value()}};
}

CallPlan Embedding::plan(const Topology& topology) const {
  return {signatureOf(spec), fusedRoute(topology, output.bytes()), output.bytes()};
}

CallPlan EmbeddingBags::plan(const Topology& topology) const {
  return {signatureOf(spec), fusedRoute(topology, output.bytes()), output.bytes()};
}

}  // namespace car
