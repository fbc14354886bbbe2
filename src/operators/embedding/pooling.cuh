// Sums this rank's rows in bags. Each thread takes one unit, and the threads of a warp that share a
// bag look through its indices together. The bits are those of the CPU engine.
#pragma once

#include "compute/launch.cuh"
#include "format/bad_index.h"
#include "operators/embedding/row_readers.cuh"

namespace car {

inline constexpr int kPicksInThread = 4;

/// Each warp that sums needs this much shared memory.
using WarpPicks = std::array<Pick, kWarp * kPicksInThread>;

struct Unit {
  __device__ int columns() const { return upTo<kUnitColumns>(from->table.row.dim - column); }

  const PooledTable* from;
  int64_t sample;
  int64_t bag;
  /// The unit starts at this column of its table.
  int64_t column;
};

class Pool {
 public:
  /// All threads of a block construct a Pool, and pass a __syncthreads before they use it.
  __device__ explicit Pool(const BagTask& task) : task_(task), tables_(task.manyTables) {
    __shared__ SomeTables copy;
    if (tables_ == nullptr) {
      const auto* words = reinterpret_cast<const uint64_t*>(&task.tables);
      const auto count = static_cast<uint32_t>(task.tableCount * sizeof(PooledTable) / 8);
      for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
        reinterpret_cast<uint64_t*>(&copy)[i] = words[i];
      }
      tables_ = copy.at;
    }
  }

  /// Units are numbered in two ways: by sample, as in the output, and by table, as in the indices.
  __device__ Unit unitBySample(int64_t number) const {
    const int64_t sample = number / task_.units;
    const int64_t inSample = number - (sample * task_.units);
    const int table = lastTableUpTo(&PooledTable::firstUnit, inSample);
    return unitOf(table, sample, inSample - tables_[table].firstUnit);
  }

  __device__ Unit unitByTable(int64_t number) const {
    const int table = lastTableUpTo(&PooledTable::firstUnit, number / task_.batch);
    const int64_t inTable = number - (tables_[table].firstUnit * task_.batch);
    const auto units = divideUp<int64_t>(tables_[table].table.row.dim, kUnitColumns);
    return unitOf(table, inTable / units, inTable % units);
  }

  /// Returns the number, by sample, of the unit that holds this element of the whole batch's sums.
  __device__ int64_t unitWith(int64_t element) const {
    if (task_.width == task_.units * kUnitColumns) [[likely]] {
      return element / kUnitColumns;
    }
    const int64_t column = element % task_.width;
    const PooledTable& table = tables_[lastTableUpTo(&PooledTable::firstColumn, column)];
    return (element / task_.width * task_.units) + table.firstUnit +
           ((column - table.firstColumn) / kUnitColumns);
  }

  __device__ int64_t firstElementOf(const Unit& unit) const {
    return (unit.sample * task_.width) + unit.from->firstColumn + unit.column;
  }

  /// Returns a unit's sums. The whole warp calls this, and its `active` threads have consecutive
  /// units. `checker` sees the indices and offsets, and reports bad ones, whose bags become NaN.
  template <class A, class IndexChecker>
  __device__ __forceinline__ UnitSums<A> sum(const Unit& unit, bool active, WarpPicks& room,
                                             IndexChecker& checker) const {
    const Span span = active ? spanOf(unit.bag) : Span{0, 0, -1};
    const Crew crew = Crew::of(active ? unit.bag : -1);
    Pick* list = &room[(static_cast<int>(laneInWarp()) - crew.place) * kPicksInThread];
    const int inRound = kPicksInThread * crew.size;
    checker.see(~unit.bag, span.end);
    int64_t stray = -1;
    auto sums = filledWith<kUnitColumns>(A{0});
    for (int64_t first = span.begin; __any_sync(~0U, first < span.end); first += inRound) {
      const int count = min(upTo<kWarp * kPicksInThread>(span.end - first), inRound);
      const int found = pick<A>(*unit.from, first, count, crew, list, stray, checker);
      __syncwarp();
      addRows(task_, *unit.from, unit.column, {list, found, first}, sums);
      __syncwarp();
    }
    const bool strayed = stray >= 0 && task_.outOfRange == OutOfRange::kError;
    const uint32_t bad = __ballot_sync(~0U, strayed || span.badOffset >= 0);
    if (bad != 0) [[unlikely]] {
      if (laneInWarp() + 1 == __ffs(static_cast<int>(bad))) {
        checker.reportOnce(strayed
                               ? BadIndex{BadIndex::About::kIndex, task_.indices[stray], stray,
                                          unit.from->table.rows}
                               : BadIndex{BadIndex::About::kOffset, task_.offsets[span.badOffset],
                                          span.badOffset, task_.indices.count});
      }
      sums = (bad & crew.lanes) != 0 ? filledWith<kUnitColumns>(static_cast<A>(NAN)) : sums;
    }
    return sums;
  }

  /// Takes the mean, rounds, and writes the unit's columns from `begin` up to `end` to the output,
  /// which starts with sample `firstSample`.
  template <class A>
  __device__ __forceinline__ void finish(const Unit& unit, UnitSums<A> sums, int begin, int end,
                                         int64_t firstSample) const {
    if (task_.mode == BagMode::kMean) {
      const auto size = static_cast<A>(std::max<int64_t>(sizeOf(unit.bag), 1));
#pragma unroll
      for (int i = 0; i < kUnitColumns; ++i) {
        sums[i] /= size;
      }
    }
    storeElements(task_.output, task_.dtype, firstElementOf(unit) - (firstSample * task_.width),
                  sums, begin, end);
  }

 private:
  /// A bag's range in the indices. It is empty if one of the bag's offsets is bad.
  struct Span {
    int64_t begin;
    int64_t end;
    int64_t badOffset;
  };

  __device__ int lastTableUpTo(int64_t PooledTable::* start, int64_t place) const {
    return countWhile(task_.tableCount - 1, [&](int i) { return tables_[i + 1].*start <= place; });
  }

  __device__ Unit unitOf(int table, int64_t sample, int64_t inRow) const {
    return {&tables_[table], sample, (table * task_.batch) + sample, inRow * kUnitColumns};
  }

  __device__ Span spanOf(int64_t bag) const {
    const int64_t count = task_.indices.count;
    int64_t begin = 0;
    int64_t next = 0;
    task_.offsets.visitIntegers([&](const auto* offsets) {
      begin = offsets[bag];
      next = offsets[std::min(bag + 1, task_.offsets.count - 1)];
    });
    const int64_t end = bag + 1 < task_.offsets.count ? next : count;
    if (begin < 0 || begin > (bag == 0 ? 0 : count)) {
      return {0, 0, bag};
    }
    return end < begin || end > count ? Span{0, 0, bag + 1} : Span{begin, end, -1};
  }

  __device__ int64_t sizeOf(int64_t bag) const {
    const Span span = spanOf(bag);
    int64_t size = span.end - span.begin;
    for (int64_t i = span.begin; task_.padding >= 0 && i < span.end; ++i) {
      size -= task_.indices[i] == task_.padding ? 1 : 0;
    }
    return size;
  }

  // The threads of a warp that have the same bag. They are neighbours.
  struct Crew {
    __device__ static Crew of(int64_t bag) {
      const uint32_t lanes = __match_any_sync(~0U, bag);
      const uint32_t before = lanes & ((1U << laneInWarp()) - 1);
      return {lanes, __popc(lanes), before, __popc(before)};
    }

    uint32_t lanes;
    int size;
    uint32_t before;
    int place;
  };

  // Lists this rank's rows among `count` indices, which the crew shares out. Returns their number.
  template <class A, class IndexChecker>
  __device__ __forceinline__ int pick(const PooledTable& from, int64_t first, int count,
                                      const Crew& crew, Pick* list, int64_t& stray,
                                      IndexChecker& checker) const {
    const Table& table = from.table;
    const bool byPosition = sizeof(A) == 8 || from.reader == RowReader::kAnything;
    int64_t indices[kPicksInThread] = {};
    const auto load = [&](const auto* all) {
#pragma unroll
      for (int k = 0; k < kPicksInThread; ++k) {
        indices[k] = all[first + min((k * crew.size) + crew.place, count - 1)];
      }
    };
    if (count > 0) {
      task_.indices.visitIntegers(load);
    }
    int found = 0;
#pragma unroll
    for (int k = 0; k < kPicksInThread; ++k) {
      const int offset = (k * crew.size) + crew.place;
      if (k > 0 && __any_sync(~0U, offset < count) == 0) {
        break;
      }
      checker.see(first + offset, indices[k]);
      stray = offset < count && !table.contains(indices[k]) ? first + offset : stray;
      const bool own = offset < count && table.owns(indices[k]) && indices[k] != task_.padding;
      const uint32_t owners = __ballot_sync(~0U, own);
      if (own) {
        list[found + __popc(owners & crew.before)] = {
            static_cast<uint32_t>(byPosition ? offset : indices[k] - table.begin),
            weightAt<float>(task_, first + offset)};
      }
      found += __popc(owners & crew.lanes);
    }
    return found;
  }

  const BagTask& task_;
  const PooledTable* tables_;
};

}  // namespace car
