// Adds one unit of a few rows to a thread's sums, in the way that a RowReader names.
#pragma once

#include "compute/runs.cuh"
#include "operators/embedding/gpu_tasks.h"
#include "operators/embedding/row_bytes.cuh"

namespace car {

template <class A>
using UnitSums = std::array<A, kUnitColumns>;

// These loads are relaxed, since ptxas moves a plain one down to its use, and so waits row by row.

__device__ __forceinline__ void loadNow(const std::byte* from, uint32_t& word) {
  asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
}

__device__ __forceinline__ void loadNow(const std::byte* from, uint2& word) {
  asm volatile("ld.relaxed.cta.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(word.x), "=r"(word.y)
               : "l"(from));
}

__device__ __forceinline__ void loadNow(const std::byte* from, uint4& word) {
  asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(from));
}

// These types hold one unit of a row as stored: `kWords` of codes or elements, then any scale.

template <class T>
struct DenseUnit {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kWords = kUnitColumns * sizeof(T) / sizeof(uint4);
  static constexpr int kScaleWords = 0;

  __device__ UnitSums<float> values() const {
    const auto elements = std::bit_cast<std::array<T, kUnitColumns>>(words);
    UnitSums<float> all;
#pragma unroll
    for (int i = 0; i < kUnitColumns; ++i) {
      all[i] = widen(elements[i]);
    }
    return all;
  }

  std::array<uint4, kWords> words;
};

template <int kCodeBits, class Word, class Scale>
struct CodedUnit {
  static constexpr int kBits = kCodeBits;
  static constexpr int kWords = kUnitColumns * kBits / 8 / sizeof(Word);
  static constexpr int kScaleWords = 2 * sizeof(Scale) / sizeof(Word);

  // Putting a code in the low bits of 2^23, then subtracting that, is much faster than converting.
  __device__ UnitSums<float> values() const {
    struct Parts {
      std::array<uint32_t, kBits / 2> codes;
      Scale scale;
      Scale bias;
    };
    constexpr int kInByte = 8 / kBits;
    constexpr uint32_t kLowestInBytes = 0x01010101U * ((1U << kBits) - 1);
    const auto [codes, scale, bias] = std::bit_cast<Parts>(words);
    UnitSums<float> all;
#pragma unroll
    for (int i = 0; i < kUnitColumns; ++i) {
      const uint32_t bytes = (codes[i / kInByte / 4] >> (i % kInByte * kBits)) & kLowestInBytes;
      const float code =
          __uint_as_float(__byte_perm(bytes, 0x4b000000U, 0x7440 + (i / kInByte % 4))) - 0x1p23F;
      all[i] = RowScale{widen(scale), widen(bias)}.valueOf(code);
    }
    return all;
  }

  std::array<Word, kWords + kScaleWords> words;
};

/// One of this rank's rows in a bag.
struct alignas(8) Pick {
  /// The row's number in the shard. For `kAnything`, it is the position after `Picks::first`.
  uint32_t row;
  float weight;
};

struct Picks {
  const Pick* list;
  int count;
  int64_t first;
};

__device__ __noinline__ inline double anyWeight(const std::byte* data, DType dtype,
                                                int64_t position) {
  double weight = 0;
  visitFloating(dtype, [&]<class T>(T /*type*/) {
    weight = widen(reinterpret_cast<const T*>(data)[position]);
  });
  return weight;
}

template <class A>
__device__ __forceinline__ A weightAt(const BagTask& task, int64_t position) {
  const Numbers& weights = task.weights;
  if (weights.data == nullptr) {
    return 1;
  }
  return weights.dtype == DType::kFloat32
             ? reinterpret_cast<const float*>(weights.data)[position]
             : static_cast<A>(anyWeight(weights.data, weights.dtype, position));
}

template <class Unit>
__device__ __forceinline__ void addAlignedRows(const PooledTable& from, uint32_t unit,
                                               const Picks& picks, UnitSums<float>& sums) {
  // A thread keeps as many rows in flight as its registers have room for. Prefetching rows to L2 is
  // slower, and so are more warps with fewer rows in flight.
  constexpr int kBytesInFlight = 168;
  constexpr int kRows = std::max(std::min<int>(kBytesInFlight / sizeof(Unit), 10), 2);
  constexpr int kAllWords = Unit::kWords + Unit::kScaleWords;
  constexpr uint32_t kWordBytes = sizeof(Unit) / kAllWords;
  // These point into the shard's first row. A unit that the row's end cuts short rereads a word.
  const std::byte* words[kAllWords];
#pragma unroll
  for (int i = 0; i < kAllWords; ++i) {
    const uint32_t inCodes = from.codesAt + (((unit * Unit::kWords) + i) * kWordBytes);
    words[i] = from.table.data + (i < Unit::kWords
                                      ? min(inCodes, from.lastByteAt / kWordBytes * kWordBytes)
                                      : from.scaleAt + ((i - Unit::kWords) * kWordBytes));
  }
  const auto stride = static_cast<uint32_t>(from.table.rowStride);
  for (int done = 0; done < picks.count; done += kRows) {
    Unit units[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const uint32_t row = picks.list[min(done + k, picks.count - 1)].row;
#pragma unroll
      for (int i = 0; i < kAllWords; ++i) {
        loadNow(words[i] + (uint64_t{row} * stride), units[k].words[i]);
      }
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (k > 0 && done + k >= picks.count) {
        break;
      }
      const float weight = picks.list[done + k].weight;
      const UnitSums<float> values = units[k].values();
#pragma unroll
      for (int i = 0; i < kUnitColumns; ++i) {
        sums[i] = fmaf(weight, values[i], sums[i]);
      }
    }
  }
}

__device__ __noinline__ inline double valueAt(const Table& table, int64_t index, int64_t column) {
  const RowFormat& format = table.row;
  const int bits = format.bits();
  if (bits > 0) {
    const uint64_t byte = readRow(table, index, format.codesAt() + (column * bits / 8), 1).low;
    const uint32_t code = (byte >> (column * bits % 8)) & ((1U << bits) - 1);
    return scaleFrom(format, readScale(table, index).low).valueOf(static_cast<float>(code));
  }
  double value = 0;
  visitFloating(format.dtype, [&]<class T>(T /*type*/) {
    const Vector element = readRow(table, index, column * int64_t{sizeof(T)}, sizeof(T));
    value = widen(std::bit_cast<std::array<T, kVectorBytes / sizeof(T)>>(element)[0]);
  });
  return value;
}

template <class A>
__device__ __forceinline__ void addAnyRows(const BagTask& task, const Table& table, int64_t column,
                                           const Picks& picks, UnitSums<A>& sums) {
  const int columns = upTo<kUnitColumns>(table.row.dim - column);
  for (int k = 0; k < picks.count; ++k) {
    const int64_t position = picks.first + picks.list[k].row;
    const int64_t index = task.indices[position];
    const A weight = weightAt<A>(task, position);
#pragma unroll
    for (int i = 0; i < kUnitColumns; ++i) {
      if (i < columns) {
        sums[i] = fma(weight, static_cast<A>(valueAt(table, index, column + i)), sums[i]);
      }
    }
  }
}

/// Adds the picked rows in their order, from `column` on. Sums beyond the row's end are undefined.
template <class A>
__device__ __forceinline__ void addRows(const BagTask& task, const PooledTable& from,
                                        int64_t column, const Picks& picks, UnitSums<A>& sums) {
  if constexpr (std::is_same_v<A, float>) {
    const auto with = [&]<class Unit>(std::type_identity<Unit> /*type*/) {
      addAlignedRows<Unit>(from, column / kUnitColumns, picks, sums);
    };
    switch (from.reader) {
      case RowReader::kFloat32:
        return with(std::type_identity<DenseUnit<float>>{});
      case RowReader::kFloat16:
        return with(std::type_identity<DenseUnit<Float16>>{});
      case RowReader::kBFloat16:
        return with(std::type_identity<DenseUnit<BFloat16>>{});
      case RowReader::kFused8Wide:
        return with(std::type_identity<CodedUnit<8, uint2, float>>{});
      case RowReader::kFused8:
        return with(std::type_identity<CodedUnit<8, uint32_t, float>>{});
      case RowReader::kTbe8:
        return with(std::type_identity<CodedUnit<8, uint32_t, Float16>>{});
      case RowReader::kCodes4:
        return with(std::type_identity<CodedUnit<4, uint32_t, Float16>>{});
      case RowReader::kCodes2:
        return with(std::type_identity<CodedUnit<2, uint32_t, Float16>>{});
      case RowReader::kAnything:
        break;
    }
  }
  addAnyRows(task, from.table, column, picks, sums);
}

}  // namespace car
