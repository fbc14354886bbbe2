// Quantization in scaled blocks, on the neighbouring elements that one thread holds.
#pragma once

#include "operators/norm/block_kernels.h"
#include "operators/norm/norm_lanes.cuh"

namespace car {

/// A thread quantizes a run of two to this power elements, which is a vector of a 16-bit type.
inline constexpr int kRunShift = 3;
inline constexpr int kBlockRun = 1 << kRunShift;

__device__ inline float globalScaleOf(const FlatBlocks& blocks) {
  return blocks.globalScale != nullptr ? *blocks.globalScale : 1;
}

/// A run has a `number` among all runs, and a `column` among those of its row.
struct RunPlace {
  bool exists;
  uint64_t number;
  uint64_t row;
  uint64_t column;
};

/// Takes the largest magnitude of each of a thread's runs, and returns those of their blocks. The
/// whole warp calls this, with a block's runs in neighbouring lanes.
template <int kCount>
__device__ __forceinline__ auto largestOfBlocks(const FlatBlocks& blocks,
                                                const Packed<float, kCount>& ofRuns) {
  return allAcrossWarp(ofRuns, Largest{}, 1U << (blocks.scaling.blockShift() - kRunShift));
}

/// `largest` is the largest magnitude in the run's block.
template <class A>
__device__ __forceinline__ void quantizeRun(const FlatBlocks& blocks, float global,
                                            const Packed<A, kBlockRun>& values, float largest,
                                            RunPlace at) {
  if (!at.exists) {
    return;
  }
  const int shift = blocks.scaling.blockShift() - kRunShift;
  const BlockScale scale = blocks.scaling.scaleFor(largest, global);
  if (blocks.scaling.hasFp4Codes()) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kBlockRun; ++i) {
      codes |= uint32_t{toFloat4(static_cast<float>(values[i]) * scale.factor)} << (4 * i);
    }
    reinterpret_cast<uint32_t*>(blocks.codes)[at.number] = codes;
  } else {
    reinterpret_cast<uint64_t*>(blocks.codes)[at.number] =
        std::bit_cast<uint64_t>(float8CodesOf(values, scale.factor));
  }
  if (const uint64_t block = at.column >> shift; block << shift == at.column) {
    blocks.scales[blocks.map.offsetOf(at.row, block)] = scale.code;
  }
}

/// Rounds a thread's `kCount` runs of a norm's result to T, stores them unless `normed` is null,
/// and quantizes them. The whole warp calls this.
template <class T, int kCount, class ValuesAt, class PlaceOf>
__device__ __forceinline__ void roundAndQuantize(const FlatBlocks& blocks, float global,
                                                 std::byte* normed, const ValuesAt& valuesAt,
                                                 const PlaceOf& placeOf) {
  Packed<T, kBlockRun> runs[kCount];
  const auto largest = largestOfBlocks(blocks, generate<kCount>([&](int n) {
                                         runs[n] = narrowed<T>(valuesAt(n));
                                         return largestMagnitude(widened(runs[n]));
                                       }));
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const RunPlace at = placeOf(n);
    if (normed != nullptr && at.exists) {
      reinterpret_cast<Vector*>(normed)[at.number] = std::bit_cast<Vector>(runs[n]);
    }
    quantizeRun(blocks, global, widened(runs[n]), largest[n], at);
  }
}

/// A GEMM reads whole tiles or words of scales. All of the `threads` call this.
__device__ inline void clearPadding(const FlatBlocks& blocks, uint32_t thread, uint32_t threads) {
  const ScaleMap& map = blocks.map;
  if (map.layout == ScaleLayout::kLinear) {
    return;
  }
  if (const auto rows = static_cast<uint32_t>(map.rows % ScaleMap::kTileRows);
      map.layout == ScaleLayout::kSwizzled && rows > 0) {
    // A word has one row of a tile.
    auto* words = reinterpret_cast<uint32_t*>(blocks.scales + map.offsetOf(map.rows - rows, 0));
    const int64_t count = map.storedBlocks() / ScaleMap::kTileBlocks * ScaleMap::kTileRows;
    for (int64_t word = thread; word < count; word += threads) {
      const uint32_t inTile = static_cast<uint32_t>(word) % ScaleMap::kTileRows;
      if ((inTile / 4) + (inTile % 4 * ScaleMap::kRowsInQuarter) >= rows) {
        words[word] = 0;
      }
    }
  }
#pragma unroll 1
  for (int64_t row = map.rows; map.layout == ScaleLayout::kPacked && row < map.storedRows();
       ++row) {
#pragma unroll 1
    for (int64_t block = thread; block < map.storedBlocks(); block += threads) {
      blocks.scales[map.offsetOf(row, block)] = 0;
    }
  }
  for (int64_t block = map.blocks; block < map.storedBlocks(); ++block) {
    for (int64_t row = thread; row < map.rows; row += threads) {
      blocks.scales[map.offsetOf(row, block)] = 0;
    }
  }
}

}  // namespace car
