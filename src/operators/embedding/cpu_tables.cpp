#include "operators/embedding/cpu_tables.h"

#include <utility>
#include <vector>

#include "compute/cpu_tiles.h"

namespace car {
namespace {

// Tables do not fit in a cache, so a row is prefetched this many rows ahead.
constexpr size_t kRowsAhead = 24;
constexpr size_t kLineBytes = 64;
constexpr size_t kMostBytesAhead = 8 * kLineBytes;

// A reader gives a row's values by unit (an element, or a byte of codes) and by place in the unit.

template <class T>
struct DenseReader {
  static constexpr int kInUnit = 1;

  DenseReader(const RowFormat& /*format*/, const std::byte* row) : elements(row) {}

  auto operator()(int64_t unit, int /*place*/) const {
    return widen(loadAt<T>(elements + (unit * sizeof(T))));
  }

  const std::byte* elements;
};

template <int kBits>
struct CodeReader {
  static constexpr int kInUnit = 8 / kBits;

  CodeReader(const RowFormat& format, const std::byte* row)
      : codes(format.codesOf(row)), scale(format.scaleOf(row)) {}

  float operator()(int64_t unit, int place) const {
    return scale.valueOf(static_cast<float>((codes[unit] >> (place * kBits)) & ((1 << kBits) - 1)));
  }

  const uint8_t* codes;
  RowScale scale;
};

template <class Visitor>
void visitReader(const RowFormat& format, const Visitor& visitor) {
  if (format.bits() == 8) {
    visitor(std::type_identity<CodeReader<8>>{});
  } else if (format.bits() == 4) {
    visitor(std::type_identity<CodeReader<4>>{});
  } else if (format.bits() == 2) {
    visitor(std::type_identity<CodeReader<2>>{});
  } else {
    visitFloating(format.dtype,
                  [&]<class T>(T /*type*/) { visitor(std::type_identity<DenseReader<T>>{}); });
  }
}

// Calls `body(column, unit, place)` for `count` values.
template <int kInUnit, class Body>
void forEachColumn(int64_t count, const Body& body) {
  for (int64_t unit = 0; unit < count / kInUnit; ++unit) {
    for (int place = 0; place < kInUnit; ++place) {
      body((unit * kInUnit) + place, unit, place);
    }
  }
  for (int64_t i = count / kInUnit * kInUnit; i < count; ++i) {
    body(i, i / kInUnit, static_cast<int>(i % kInUnit));
  }
}

// This rank's rows in one table's bags.
struct Picks {
  // This does not branch on who owns a row, since the CPU would have to guess for every index.
  [[gnu::noinline]] Picks(const Table& table, const Bags& bags, int64_t firstBag)
      : rows(bags.start(firstBag + bags.batch) - bags.start(firstBag) + 1),
        weights(bags.weights ? rows.size() : 0),
        ends(bags.batch) {
    const int64_t padding = bags.padding.value_or(-1);
    const Table local = table;
    size_t count = 0;
    for (int64_t sample = 0; sample < bags.batch; ++sample) {
      const int64_t bag = firstBag + sample;
      bags.indices.forEach(bags.start(bag), bags.start(bag + 1), [&](int64_t i, int64_t index) {
        rows[count] = index;
        if (bags.weights) {
          weights[count] = bags.weights->number(i);
        }
        count += static_cast<size_t>(local.owns(index)) & static_cast<size_t>(index != padding);
      });
      ends[sample] = count;
    }
    rows.resize(count);
  }

  std::vector<int64_t> rows;
  /// `weights` is empty if all weights are 1. `ends` has the end of each bag in `rows`.
  std::vector<double> weights;
  std::vector<size_t> ends;
};

// Sums `count` columns of a bag's rows, from `first` on. When `count` is kColumns, the loops have
// fixed lengths, and the sums stay in registers.
template <class Reader, int kColumns, class A, class RowAt>
void poolColumns(const RowFormat& format, const Picks& picks, size_t begin, size_t end,
                 const RowAt& rowAt, int64_t first, int64_t count, A* output) {
  constexpr int kInUnit = Reader::kInUnit;
  A sums[kInUnit][kColumns / kInUnit] = {};
  for (size_t pick = begin; pick < end; ++pick) {
    const Reader reader(format, rowAt(pick));
    const auto weight = static_cast<A>(picks.weights.empty() ? 1 : picks.weights[pick]);
    for (int place = 0; place < kInUnit; ++place) {
      for (int64_t unit = 0; unit < divideUp<int64_t>(count, kInUnit); ++unit) {
        const auto value = static_cast<A>(reader((first / kInUnit) + unit, place));
        sums[place][unit] = std::fma(weight, value, sums[place][unit]);
      }
    }
  }
  forEachColumn<kInUnit>(
      count, [&](int64_t i, int64_t unit, int place) { output[first + i] = sums[place][unit]; });
}

template <class Reader, class A>
void pool(const Table table, const Picks& picks, const Sums& matrix, int64_t column) {
  constexpr int kColumns = 128;
  const size_t bytesAhead = std::min(table.row.bytes(), kMostBytesAhead);
  const auto rowAt = [&](size_t pick) -> const std::byte* {
    const std::byte* later =
        table.rowAt(picks.rows[std::min(pick + kRowsAhead, picks.rows.size() - 1)]);
    for (size_t offset = 0; offset < bytesAhead; offset += kLineBytes) {
      __builtin_prefetch(later + offset);
    }
    __builtin_prefetch(later + bytesAhead - 1);
    return table.rowAt(picks.rows[pick]);
  };
  size_t begin = 0;
  for (int64_t sample = 0; const size_t end : picks.ends) {
    A* sums = reinterpret_cast<A*>(matrix.data) + matrix.startOf(sample++) + column;
    int64_t first = 0;
    for (; first + kColumns <= table.row.dim; first += kColumns) {
      poolColumns<Reader, kColumns>(table.row, picks, begin, end, rowAt, first, kColumns, sums);
    }
    if (first < table.row.dim) {
      poolColumns<Reader, kColumns>(table.row, picks, begin, end, rowAt, first,
                                    table.row.dim - first, sums);
    }
    begin = end;
  }
}

// Copies the picked rows of a table with strided columns, and returns the table of those copies.
Table compacted(const Table& table, Picks& picks, std::vector<std::byte>& copies) {
  const auto bytes = static_cast<int64_t>(table.row.bytes());
  copies.resize(picks.rows.size() * bytes);
  int64_t count = 0;
  for (int64_t& index : picks.rows) {
    copyRow(table, std::exchange(index, count), copies.data() + (count * bytes));
    ++count;
  }
  return {table.row, copies.data(), bytes, static_cast<int64_t>(table.row.width()),
          0,         count,         count};
}

template <class Reader, class T>
void convertRows(const RowFormat& format, std::span<const std::byte* const> rows,
                 T* __restrict values) {
  for (const std::byte* row : rows) {
    if (row == nullptr) {
      std::fill_n(values, format.dim, T{});
    } else {
      const Reader reader(format, row);
      forEachColumn<Reader::kInUnit>(format.dim, [&](int64_t i, int64_t unit, int place) {
        values[i] = rounded<T>(reader(unit, place));
      });
    }
    values += format.dim;
  }
}

}  // namespace

void copyRow(const Table& table, int64_t index, std::byte* to) {
  const size_t width = table.isStrided() ? table.row.width() : table.row.bytes();
  const std::byte* from = table.rowAt(index);
  for (size_t done = 0; done < table.row.bytes(); done += width, from += table.columnStride) {
    std::memcpy(to + done, from, width);
  }
}

void unpackRows(VectorLevel level, const RowFormat& format, std::span<const std::byte* const> rows,
                DType dtype, std::byte* output) {
  if (format.bits() == 0 && format.dtype == dtype) {
    const size_t bytes = format.bytes();
    for (const std::byte* row : rows) {
      output = row == nullptr ? std::fill_n(output, bytes, std::byte{0})
                              : std::copy_n(row, bytes, output);
    }
    return;
  }
  visitFloating(dtype, [&]<class T>(T /*type*/) {
    visitReader(format, [&]<class Reader>(std::type_identity<Reader> /*type*/) {
      vectorized(level, [&] { convertRows<Reader>(format, rows, reinterpret_cast<T*>(output)); });
    });
  });
}

void poolOwnRows(VectorLevel level, const Table& table, int64_t number, const Bags& bags,
                 const Sums& sums, int64_t column) {
  // The conversion of the weights must not depend on the caller's floating-point mode.
  const StandardArithmetic arithmetic;
  Picks picks(table, bags, number * bags.batch);
  std::vector<std::byte> copies;
  const Table source = table.isStrided() ? compacted(table, picks, copies) : table;
  visitWide(sums.dtype, [&]<class A>(A /*type*/) {
    visitReader(table.row, [&]<class Reader>(std::type_identity<Reader> /*type*/) {
      vectorized(level, [&] { pool<Reader, A>(source, picks, sums, column); });
    });
  });
}

void divideAndRound(VectorLevel level, DType wide, const std::byte* sums, int64_t count,
                    int64_t divisor, DType dtype, std::byte* output) {
  visitWide(wide, [&]<class A>(A /*type*/) {
    visitFloating(dtype, [&]<class T>(T /*type*/) {
      vectorized(level, [=] {
        for (int64_t i = 0; i < count; ++i) {
          reinterpret_cast<T*>(output)[i] =
              rounded<T>(reinterpret_cast<const A*>(sums)[i] / static_cast<A>(divisor));
        }
      });
    });
  });
}

}  // namespace car
