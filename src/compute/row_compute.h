// The local steps of the sparse allreduce, on whichever device holds the rows.
#pragma once

#include "compute/memory_access.h"
#include "format/element.h"
#include "format/layout.h"

namespace car {

struct alignas(kVectorBytes) GroupCount {
  int64_t groups;
  /// These are the position of the first index outside the table, or -1, and that index.
  int64_t strayPosition;
  int64_t stray;
};

/// The positions of equal indices. Those outside the table are in no group.
struct Groups {
  /// `keys` is padded with the table's size to a multiple of this.
  static constexpr int64_t kKeyPadding = 8;

  /// `keys[g]` is the index that group g stands for. The keys rise.
  int64_t* keys = nullptr;
  /// Group g has `positions[starts[g]]` up to `positions[starts[g + 1]]`, rising.
  int64_t* starts = nullptr;
  int64_t* positions = nullptr;
};

struct Rows {
  std::byte* data;
  DType dtype;
  int64_t width;
};

/// A matrix that lies in several places. Part i starts with row `firstRow[i]`, and those rise.
struct RowParts {
  static constexpr int kMost = 8;

  int count = 0;
  int64_t firstRow[kMost] = {};
  const std::byte* data[kMost] = {};
};

/// Row i of `to` becomes the sum, in order, of some rows of `from`, divided and then rounded. One
/// of the two matrices has the type that the other is summed in. An empty sum is -0, which changes
/// no bit of what it is added to. The columns that `from` lacks are -0 too.
struct RowSum {
  struct Range {
    int64_t begin;
    int64_t end;
  };

  CAR_INLINE Range termsOf(int64_t row) const {
    if (groups.starts == nullptr) {
      return {row, row + 1};
    }
    int64_t group = row;
    if (wanted != nullptr) {
      group = countWhile(groupCount, [&](int64_t i) { return groups.keys[i] < wanted[row]; });
      if (group == groupCount || groups.keys[group] != wanted[row]) {
        return {0, 0};
      }
    }
    return {groups.starts[group], groups.starts[group + 1]};
  }

  template <class T>
  CAR_INLINE const T* rowOf(int64_t term) const {
    int64_t row = groups.positions == nullptr ? term : groups.positions[term];
    const std::byte* data = from.data;
    if (parts.count > 0) {
      const int part =
          countWhile(parts.count - 1, [&](int i) { return parts.firstRow[i + 1] <= row; });
      data = parts.data[part];
      row -= parts.firstRow[part];
    }
    return reinterpret_cast<const T*>(data) + (row * from.width);
  }

  Rows from;
  Rows to;
  int64_t rows;
  /// Row i sums group i. Without groups, it takes only row i of `from`.
  Groups groups{};
  /// If this is not null, row i instead sums the group whose key is `wanted[i]`, if there is one.
  const int64_t* wanted = nullptr;
  int64_t groupCount = 0;
  int divisor = 1;
  /// If there are any parts, they take the place of `from.data`.
  RowParts parts{};
};

/// Calls `visitor(From{}, To{})` with the types of a RowSum.
template <class Visitor>
void visitRowTypes(DType from, DType to, const Visitor& visitor) {
  const bool narrows = elementBytes(to) < elementBytes(from);
  visit(narrows ? to : from, [&]<class T>(T /*type*/) {
    narrows ? visitor(Accumulator<T>{}, T{}) : visitor(T{}, Accumulator<T>{});
  });
}

class RowCompute {
 public:
  virtual ~RowCompute() = default;

  /// `indices` is flat. The arrays of `groups` have room for its count plus kKeyPadding. `runs` is
  /// empty, or has the lengths of sorted runs of int64 keys that make up the indices.
  virtual void group(const Layout& indices, std::span<const int64_t> runs, int64_t tableRows,
                     const Groups& groups, GroupCount* groupCount) = 0;

  virtual void sum(const RowSum& task) = 0;
};

}  // namespace car
