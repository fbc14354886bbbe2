// Packs the rows of a plain lookup into segments, and unpacks those into the output.
#pragma once

#include "compute/runs.cuh"
#include "format/bad_index.h"
#include "operators/embedding/gpu_tasks.h"
#include "operators/embedding/row_bytes.cuh"

namespace car {

/// The segments that some threads work on together, and this thread's place among them.
struct SegmentRange {
  uint32_t begin;
  uint32_t end;
  uint32_t thread;
  uint32_t threads;
};

/// A segment, and this thread's place in the team that works on it.
struct Segment {
  /// This counts from the first vector of the task.
  uint32_t firstVector;
  int64_t token;
  int64_t index;
  int64_t firstColumn;
  int columns;
  int member;
  int teamSize;
};

/// Calls `body` for each segment. A team of up to a warp has a thread for about two of its `parts`.
template <class Body>
__device__ __forceinline__ void forEachSegment(const EmbeddingTask& task, const SegmentRange& range,
                                               uint32_t parts, const Body& body) {
  const Segments& segments = task.segments;
  const int shift = min(31 - __clz(static_cast<int>(max(parts - 1, 1U))), 5);
#pragma unroll 1
  for (uint32_t number = range.begin + (range.thread >> shift); number < range.end;
       number += range.threads >> shift) {
    const uint32_t counted = task.firstSegment + number;
    const int64_t token = task.firstToken + (counted / segments.inRow);
    const int64_t column = int64_t{counted % segments.inRow} * segments.columns;
    body(Segment{number * segments.vectors, token, task.indices[token], column,
                 static_cast<int>(std::min<int64_t>(task.table.row.dim - column, segments.columns)),
                 static_cast<int>(range.thread & ((1U << shift) - 1)), 1 << shift});
  }
}

/// The team calls `store(i, load(true, i))` for `count` vectors, with many of the loads in flight.
template <class Load, class Store>
__device__ __forceinline__ void moveVectors(const Segment& segment, int count, const Load& load,
                                            const Store& store) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (int first = segment.member; first < count; first += kBatch * segment.teamSize) {
    Vector values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int i = first + (k * segment.teamSize);
      values[k] = load(i < count, i);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (const int i = first + (k * segment.teamSize); i < count) {
        store(i, values[k]);
      }
    }
  }
}

template <class IndexChecker>
__device__ __forceinline__ void checkIndex(const EmbeddingTask& task, int64_t token, int64_t index,
                                           IndexChecker& checker) {
  checker.see(token, index);
  if (!task.table.contains(index) && task.outOfRange == OutOfRange::kError) [[unlikely]] {
    checker.reportOnce({BadIndex::About::kIndex, index, token, task.table.rows});
  }
}

/// Returns the bits that stand in for a row that is not in the table.
__device__ inline Vector missingRow(const EmbeddingTask& task) {
  const uint64_t bits = task.outOfRange == OutOfRange::kError ? poisonFor(task.dtype) : 0;
  return {bits, bits};
}

/// Calls `emit(vector's number, its bytes)` for the segments that this rank has.
template <class IndexChecker, class Emit>
__device__ __forceinline__ void packSegments(const EmbeddingTask& task, const SegmentRange& range,
                                             IndexChecker& checker, const Emit& emit) {
  const Table& table = task.table;
  const int bits = table.row.bitsInColumn();
  const auto vectors = static_cast<int>(task.segments.vectors);
  const int scaleAt = table.row.bits() > 0 ? vectors - 1 : -1;
  forEachSegment(task, range, vectors, [&](const Segment& segment) {
    if (segment.member == 0) {
      checkIndex(task, segment.token, segment.index, checker);
    }
    if (!table.owns(segment.index)) {
      return;
    }
    const int64_t offset = table.row.codesAt() + (segment.firstColumn / 8 * bits);
    const int bytes = divideUp(segment.columns * bits, 8);
    const auto* from = reinterpret_cast<const Vector*>(table.rowAt(segment.index) + offset);
    const int whole = isAligned(from) && !table.isStrided() ? bytes / int{kVectorBytes} : 0;
    const auto put = [&](int i, Vector value) { emit(segment.firstVector + i, value); };
    moveVectors(
        segment, whole, [&](bool wanted, int i) { return wanted ? from[i] : Vector{}; }, put);
#pragma unroll 1
    for (int i = whole + segment.member; i < vectors; i += segment.teamSize) {
      const int done = i * int{kVectorBytes};
      put(i, i == scaleAt
                 ? readScale(table, segment.index)
                 : readRow(table, segment.index, offset + done, upTo<kVectorBytes>(bytes - done)));
    }
  });
}

// Unpacks the segments into an output of the table's own dtype.
template <class Load>
__device__ __forceinline__ void copySegments(const EmbeddingTask& task, const SegmentRange& range,
                                             const Load& load) {
  const auto width = static_cast<int>(task.table.row.width());
  forEachSegment(task, range, task.segments.vectors, [&](const Segment& segment) {
    const int64_t first = (segment.token * task.table.row.dim) + segment.firstColumn;
    auto* to = reinterpret_cast<Vector*>(task.output + (first * width));
    const int bytes = segment.columns * width;
    const int whole = isAligned(to) ? bytes / int{kVectorBytes} : 0;
    const bool exists = task.table.contains(segment.index);
    const auto get = [&](bool wanted, int i) {
      return load(wanted && exists, segment.firstVector + i, missingRow(task));
    };
    moveVectors(segment, whole, get, [&](int i, Vector value) { to[i] = value; });
#pragma unroll 1
    for (int i = whole + segment.member; i * int{kVectorBytes} < bytes; i += segment.teamSize) {
      storeRun(reinterpret_cast<uint16_t*>(to + i),
               std::bit_cast<std::array<uint16_t, 8>>(get(true, i)), 0,
               (bytes - (i * int{kVectorBytes})) / 2);
    }
  });
}

inline constexpr int kColumnsInPart = 8;

// Returns the values that start at `bit` of a vector. Even float64 converts by way of float32.
__device__ __forceinline__ std::array<float, kColumnsInPart> valuesIn(const RowFormat& format,
                                                                      Vector vector, int bit,
                                                                      const RowScale& scale) {
  std::array<float, kColumnsInPart> values{};
  if (const int bits = format.bits(); bits > 0) {
    const uint64_t codes = (bit < 64 ? vector.low : vector.high) >> (bit % 64);
#pragma unroll
    for (int i = 0; i < kColumnsInPart; ++i) {
      const auto code = static_cast<uint32_t>(codes >> (i * bits)) & ((1U << bits) - 1);
      values[i] = scale.valueOf(static_cast<float>(code));
    }
    return values;
  }
  visitFloating(format.dtype, [&]<class T>(T /*type*/) {
    const auto elements = std::bit_cast<std::array<T, Partial<T>::kLanes>>(vector);
#pragma unroll
    for (int i = 0; i < Partial<T>::kLanes; ++i) {
      values[i] = static_cast<float>(widen(elements[i]));
    }
  });
  return values;
}

// A thread takes a part at a time: a few columns that lie within one vector.
template <class Load>
__device__ __forceinline__ void convertSegments(const EmbeddingTask& task,
                                                const SegmentRange& range, const Load& load) {
  const RowFormat& format = task.table.row;
  const int bits = format.bitsInColumn();
  const int inPart = min(int{kColumnsInPart}, 128 / bits);
  const auto parts = divideUp<uint32_t>(task.segments.columns, inPart);
  const auto missing =
      filledWith<kColumnsInPart>(std::bit_cast<std::array<float, 4>>(missingRow(task))[0]);
  forEachSegment(task, range, parts, [&](const Segment& segment) {
    const auto get = [&](int i) { return load(true, segment.firstVector + i, {}); };
    const RowScale scale = scaleFrom(format, get(static_cast<int>(task.segments.vectors) - 1).low);
    const int64_t first = (segment.token * format.dim) + segment.firstColumn;
    Vector next = get(min(segment.member * inPart, segment.columns - 1) * bits / 128);
#pragma unroll 1
    for (int column = segment.member * inPart; column < segment.columns;
         column += segment.teamSize * inPart) {
      const Vector vector = next;
      next = get(min(column + (segment.teamSize * inPart), segment.columns - 1) * bits / 128);
      storeElements(task.output, task.dtype, first + column,
                    task.table.contains(segment.index)
                        ? valuesIn(format, vector, column * bits % 128, scale)
                        : missing,
                    0, min(inPart, segment.columns - column));
    }
  });
}

/// `load(wanted, vector's number, otherwise)` gives what `packSegments` has emitted on some rank.
template <class Load>
__device__ __forceinline__ void unpackSegments(const EmbeddingTask& task, const SegmentRange& range,
                                               const Load& load) {
  if (task.table.row.bits() == 0 && task.table.row.dtype == task.dtype) {
    copySegments(task, range, load);
  } else {
    convertSegments(task, range, load);
  }
}

}  // namespace car
