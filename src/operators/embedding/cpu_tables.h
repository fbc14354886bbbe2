// The CPU's local steps on tables.
#pragma once

#include "compute/cpu_compute.h"
#include "format/bags.h"
#include "format/table_row.h"

namespace car {

/// Copies one of this rank's rows, as it is stored and without padding.
void copyRow(const Table& table, int64_t index, std::byte* to);

/// Writes the values of such rows one after the other. A null row is zeros.
void unpackRows(VectorLevel level, const RowFormat& format, std::span<const std::byte* const> rows,
                DType dtype, std::byte* output);

/// Sums this rank's rows in each bag of table `number`, in order, into `sums` from `column` on.
void poolOwnRows(VectorLevel level, const Table& table, int64_t number, const Bags& bags,
                 const Sums& sums, int64_t column);

/// Divides `count` float32 or float64 sums, and rounds them. `output` may be `sums`.
void divideAndRound(VectorLevel level, DType wide, const std::byte* sums, int64_t count,
                    int64_t divisor, DType dtype, std::byte* output);

}  // namespace car
