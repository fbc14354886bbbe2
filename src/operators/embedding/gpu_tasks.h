// Lookups as a GPU's kernels get them.
#pragma once

#include "format/bags.h"
#include "format/table_row.h"

namespace car {

/// A row travels as it is stored, cut into segments that can each be unpacked alone. A segment is
/// whole vectors: those of its codes or elements, and then one for the row's scale if it has one.
struct Segments {
  static Segments of(const RowFormat& row);

  uint32_t inRow;
  /// Of each but a row's last, which may have fewer.
  uint32_t columns;
  uint32_t vectors;
};

/// Part of a plain lookup: `count` segments, from number `firstSegment` of row `firstToken` on.
struct EmbeddingTask {
  size_t wireBytes() const { return kVectorBytes * count * segments.vectors; }

  Table table;
  Numbers indices;
  OutOfRange outOfRange;
  /// The whole one.
  std::byte* output;
  DType dtype;
  Segments segments;
  int64_t firstToken;
  uint32_t firstSegment;
  uint32_t count;
};

/// A thread sums this many columns of one bag: a unit.
inline constexpr int kUnitColumns = 16;

/// Which loads a table's format and alignment allow.
enum class RowReader : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFused8Wide,
  kFused8,
  kTbe8,
  kCodes4,
  kCodes2,
  kAnything,
};

struct PooledTable {
  static PooledTable of(const Table& table, int64_t firstColumn, int64_t firstUnit);

  Table table;
  /// Where its sums start in a sample's, in columns and in units.
  int64_t firstColumn;
  int64_t firstUnit;
  RowReader reader;
  /// In a row, unless the reader is `kAnything`. The last byte is that of the codes.
  uint32_t codesAt;
  uint32_t lastByteAt;
  uint32_t scaleAt;
};

/// As many as travel in a kernel's arguments.
struct SomeTables {
  static constexpr int kCount = 64;

  PooledTable at[kCount];
};

struct BagTask {
  Numbers indices;
  Numbers offsets;
  /// Without data if all are 1.
  Numbers weights;
  int64_t batch;
  /// Of a sample.
  int64_t width;
  int64_t units;
  /// Negative if there is none.
  int64_t padding;
  BagMode mode;
  OutOfRange outOfRange;
  DType dtype;
  std::byte* output;
  int tableCount;
  /// All of them, if there are more than `tables` holds.
  const PooledTable* manyTables;
  SomeTables tables;
};

}  // namespace car
