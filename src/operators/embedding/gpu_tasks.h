// The arguments of the lookup kernels.
#pragma once

#include "format/bags.h"
#include "format/table_row.h"

namespace car {

/// A row travels as it is stored, cut into segments that can each be unpacked alone. A segment is
/// whole vectors: those of its codes or elements, and then one for the row's scale if it has one.
struct Segments {
  static Segments of(const RowFormat& row);

  uint32_t inRow;
  /// Each segment has this many columns, except that a row's last may have fewer.
  uint32_t columns;
  uint32_t vectors;
};

/// Part of a plain lookup: `count` segments, from number `firstSegment` of row `firstToken` on.
struct EmbeddingTask {
  size_t wireBytes() const { return kVectorBytes * count * segments.vectors; }

  Table table;
  Numbers indices;
  OutOfRange outOfRange;
  /// This is the output of the whole lookup, and not only of this part.
  std::byte* output;
  DType dtype;
  Segments segments;
  int64_t firstToken;
  uint32_t firstSegment;
  uint32_t count;
};

/// A thread sums this many columns of one bag: a unit.
inline constexpr int kUnitColumns = 16;

/// The way to read a table's rows, which depends on the loads that its format and alignment allow.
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
  /// The table's sums start here within a sample, counted in columns and in units.
  int64_t firstColumn;
  int64_t firstUnit;
  RowReader reader;
  /// These are byte offsets in a row, unused by `kAnything`. `lastByteAt` is the codes' last byte.
  uint32_t codesAt;
  uint32_t lastByteAt;
  uint32_t scaleAt;
};

/// As many tables as fit in a kernel's arguments.
struct SomeTables {
  static constexpr int kCount = 64;

  PooledTable at[kCount];
};

struct BagTask {
  Numbers indices;
  Numbers offsets;
  /// The weights have no data if all are 1.
  Numbers weights;
  int64_t batch;
  /// A sample has this many columns, and this many units.
  int64_t width;
  int64_t units;
  /// The padding index is negative if there is none.
  int64_t padding;
  BagMode mode;
  OutOfRange outOfRange;
  DType dtype;
  std::byte* output;
  int tableCount;
  /// This points to all tables if there are more than `tables` holds, and is otherwise null.
  const PooledTable* manyTables;
  SomeTables tables;
};

}  // namespace car
