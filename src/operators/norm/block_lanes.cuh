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

/// The whole warp calls this, with a block's runs in neighbouring lanes.
template <class A>
__device__ __forceinline__ void quantizeRun(const FlatBlocks& blocks, float global,
                                            const Packed<A, kBlockRun>& values, RunPlace at) {
  const int shift = blocks.scaling.blockShift() - kRunShift;
  const BlockScale scale =
      blocks.scaling.scaleFor(acrossWarp(largestMagnitude(values), Largest{}, 1 << shift), global);
  if (!at.exists) {
    return;
  }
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
