#include "operators/embedding/gpu_tasks.h"

namespace car {
namespace {

RowReader readerFor(const Table& table) {
  const RowFormat& row = table.row;
  const uintptr_t places = reinterpret_cast<uintptr_t>(table.data) | table.rowStride |
                           (row.bits() == 0 ? 0 : row.scaleAt());
  const bool isHuge = ((table.end - table.begin) | table.rowStride | row.bytes()) >> 31 != 0;
  if (isHuge || table.isStrided() || places % (row.bits() == 0 ? kVectorBytes : 4) != 0 ||
      row.dtype == DType::kFloat64) {
    return RowReader::kAnything;
  }
  switch (row.format) {
    case TableFormat::kDense:
      if (row.dtype == DType::kFloat32) {
        return RowReader::kFloat32;
      }
      return row.dtype == DType::kFloat16 ? RowReader::kFloat16 : RowReader::kBFloat16;
    case TableFormat::kFused8:
      return places % 8 == 0 ? RowReader::kFused8Wide : RowReader::kFused8;
    case TableFormat::kTbe8:
      return RowReader::kTbe8;
    default:
      return row.bits() == 4 ? RowReader::kCodes4 : RowReader::kCodes2;
  }
}

}  // namespace

Segments Segments::of(const RowFormat& row) {
  constexpr int64_t kMostBytes = 4096;
  // A multiple of this many columns is whole vectors in every format.
  constexpr int64_t kCut = 64;
  const int64_t count = divideUp(row.dim, kMostBytes * 8 / row.bitsInColumn());
  RowFormat segment = row;
  if (count > 1) {
    segment.dim = roundUp(divideUp(row.dim, count), kCut);
  }
  const size_t vectors = row.bits() == 0 ? divideUp(segment.bytes(), kVectorBytes)
                                         : divideUp<size_t>(segment.codeBytes(), kVectorBytes) + 1;
  return {static_cast<uint32_t>(count), static_cast<uint32_t>(segment.dim),
          static_cast<uint32_t>(vectors)};
}

PooledTable PooledTable::of(const Table& table, int64_t firstColumn, int64_t firstUnit) {
  const RowFormat& row = table.row;
  const int64_t end = row.codesAt() + divideUp<int64_t>(row.dim * row.bitsInColumn(), 8);
  return {table,
          firstColumn,
          firstUnit,
          readerFor(table),
          static_cast<uint32_t>(row.codesAt()),
          static_cast<uint32_t>(end - 1),
          static_cast<uint32_t>(row.scaleAt())};
}

}  // namespace car
