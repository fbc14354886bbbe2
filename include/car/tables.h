// The arguments of lookups in sharded tables, and of the sparse allreduce. docs/tables.md has the
// formats and the results.
#pragma once

#include <functional>

#include "car/types.h"

namespace car {

enum class TableFormat : uint8_t { kDense, kFused8, kFused4, kFused2, kTbe8, kTbe4, kTbe2 };

enum class BagMode : uint8_t { kSum, kMean };

/// Whether an index outside the table throws std::out_of_range, or reads as a row of zeros.
enum class OutOfRange : uint8_t { kError, kZero };

/// This rank's rows of a table, borrowed. The ranks' shards tile [0, tableRows).
struct Shard {
  const void* data = nullptr;
  TableFormat format = TableFormat::kDense;
  /// This is the type of a dense table's elements. The other formats' elements are bytes.
  DType dtype = DType::kFloat32;
  /// Sizes and strides are in elements. Rows past the table's end are ignored.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t rowStride = 0;
  int64_t columnStride = 1;
  /// The shard's first row has this number in the table.
  int64_t rowOffset = 0;
  int64_t tableRows = 0;
  /// The `kTbe` formats need this, because their rows may be padded.
  std::optional<int64_t> embeddingDim{};
};

/// Returns how many values a row stands for. Throws std::invalid_argument if the row's width fits
/// no such number.
int64_t embeddingDim(const Shard& shard);

struct BagOptions {
  BagMode mode = BagMode::kSum;
  /// Whether `offsets` ends with the end of the last bag. Otherwise that is the end of `indices`.
  bool includeLastOffset = false;
  /// This index is left out of sums and counts. A negative one counts from the table's end.
  std::optional<int64_t> paddingIndex{};
  /// There is one weight for each index. Only `BagMode::kSum` takes weights.
  std::optional<TensorView> weights{};
  OutOfRange outOfRange = OutOfRange::kError;
  Codec codec = Codec::kNone;
  /// Whether rank r gets only part r of the batch, which the world size must divide.
  bool scatter = false;
};

struct SparseOptions {
  /// The op must be `kSum` or `kAvg`.
  ReduceOp op = ReduceOp::kSum;
  Codec codec = Codec::kNone;
};

/// Dense room for a sparse result: an index for each row, and the rows.
struct SparseOutput {
  int64_t* indices = nullptr;
  void* values = nullptr;
};

using SparseAllocator = std::function<SparseOutput(int64_t rows)>;

std::string_view name(TableFormat format);
std::string_view name(BagMode mode);
std::string_view name(OutOfRange outOfRange);

}  // namespace car
