// Lays a grid over the rows of a message, and reduces along them.
//
// A thread keeps its column, and a warp has one segment of a row. A team of blocks covers a row, or
// one block covers several. The results of a row's segments meet in shared memory, or if the team
// has more than one block, in the RowPartials of this rank's heap.
#pragma once

#include <algorithm>

#include "algorithms/launch_constants.h"
#include "compute/divisor.cuh"
#include "device/step.cuh"
#include "operators/norm/norm_lanes.cuh"

namespace car {

/// `readPartials` can add up to this many segments in the right order.
inline constexpr uint32_t kMaxSegments = 4 * kWarp;

/// This divisor is exact for numbers up to kMaxBlocks.
using SmallDivisor = Divisor<uint32_t>;

struct RowGrid {
  static bool fits(const Group& group, int64_t vectors) {
    return vectors <= int64_t{kWarp} * std::min(kMaxSegments, group.maxBlocks * kMaxWarps);
  }

  static RowGrid over(const Group& group, uint32_t rows, uint32_t vectors) {
    const uint32_t spread =
        group.worldSize > 2 ? std::min(group.maxBlocks, fitted::kBlocksForFewRows) : 1;
    const auto segments = divideUp<uint32_t>(vectors, kWarp);
    const uint32_t wanted =
        std::max(divideUp(segments, kMaxWarps), std::min(spread / rows, segments / 2));
    const uint32_t warps = divideUp(segments, wanted);
    const uint32_t blocks = divideUp(segments, warps);
    const uint32_t mostTeams = group.maxBlocks / blocks;
    const uint32_t depth = blocks > 1 ? 1 : std::min(divideUp(rows, mostTeams), kMaxWarps / warps);
    return {vectors,
            segments,
            warps,
            blocks,
            depth,
            std::min(mostTeams, divideUp(rows, depth)),
            SmallDivisor(warps),
            SmallDivisor(blocks)};
  }

  /// The teams are the last blocks. Where there is room, `headerBlocks` more come before them.
  Launch launch(const Group& group, uint32_t headerBlocks, Stream stream) const {
    return {std::min(group.maxBlocks, (teams * blocks) + headerBlocks),
            std::max<uint32_t>(depth * warps * kWarp, kMinThreads), stream, group.dependentLaunch};
  }

  /// A row has `vectors` vectors in `segments` segments. A block has `warps` warps on each row.
  /// Each of the `teams` has `blocks` blocks, and takes `depth` rows at once.
  uint32_t vectors;
  uint32_t segments;
  uint32_t warps;
  uint32_t blocks;
  uint32_t depth;
  uint32_t teams;
  SmallDivisor byWarps;
  SmallDivisor byBlocks;
};

class RowTeam {
 public:
  using Grid = RowGrid;

  static constexpr bool kIsLean = false;

  __device__ RowTeam(const Group& group, const RowGrid& grid) : group_(group), grid_(grid) {
    const uint32_t block = gridDim.x - 1 - blockIdx.x;
    const uint32_t warp = threadIdx.x / kWarp;
    team_ = grid.byBlocks.divide(block);
    level_ = grid.byWarps.divide(warp);
    segment_ = ((block - (team_ * grid.blocks) - level_) * grid.warps) + warp;
  }

  __device__ uint32_t column() const { return (segment_ * kWarp) + laneInWarp(); }

  __device__ bool hasColumn() const { return level_ < grid_.depth && column() < grid_.vectors; }

  __device__ ThreadRange range() const {
    const uint32_t ofTeam = grid_.depth * grid_.vectors;
    return {team_ < grid_.teams ? team_ * ofTeam : kNowhere,
            hasColumn() ? (level_ * grid_.vectors) + column() : kNowhere, grid_.teams * ofTeam};
  }

  /// Returns `finish(total)` for each of a thread's rows. The whole team calls this, and
  /// `values[n]` is the thread's term for its n-th row, or 0.
  template <int kCount, class Combine, class Finish>
  __device__ __forceinline__ Packed<float, kCount> reduce(Step& step,
                                                          const Packed<float, kCount>& values,
                                                          const Combine& combine,
                                                          const Finish& finish) {
    static_assert(kCount <= RowPartials::kRows);
    ++round_;
    post<kCount>(step, eachAcrossWarp(values, combine));
    const auto resultOf = [&](uint32_t n, uint32_t level) {
      return finish(grid_.blocks > 1 ? readPartials(step, n, combine)
                                     : readShared(n, level, combine));
    };
    const uint32_t level = min(level_, grid_.depth - 1);
    if constexpr (kCount == 1) {
      // No other warp waits for one that posts nothing, so that warp could miss an entry.
      return {{{grid_.blocks == 1 || hasSegment() ? resultOf(0, level) : 0}}};
    } else {
      // The warps share the rows out.
      auto& results = shared().results;
      for (uint32_t job = threadIdx.x / kWarp; job < kCount * grid_.depth;
           job += blockDim.x / kWarp) {
        const float result = resultOf(job % kCount, job / kCount);
        if (laneInWarp() == 0) {
          results[job / kCount][static_cast<int>(job % kCount)] = result;
        }
      }
      __syncthreads();
      return generate<kCount>([&](int n) { return results[level][n]; });
    }
  }

 private:
  struct Shared {
    float segments[RowPartials::kRows][kMaxWarps];
    Packed<float, RowPartials::kRows> results[kMaxWarps];
  };

  // A warp may begin a round while another still reads the last, so two buffers alternate.
  __device__ Shared& shared() const {
    __shared__ Shared memory[2];
    return memory[round_ % 2];
  }

  __device__ bool hasSegment() const { return level_ == 0 && segment_ < grid_.segments; }

  // An entry is next written two rounds later. Its writer has then seen all entries of the round
  // between, which were posted after this one had been read.
  __device__ Vector* entryOf(uint32_t n, uint32_t segment) const {
    auto* partials = reinterpret_cast<RowPartials*>(group_.ownHeap + HeapMap::kRowPartials);
    return reinterpret_cast<Vector*>(
        &partials->entries[round_ % 2][n][(team_ * grid_.segments) + segment]);
  }

  // Lane n has the value for row n.
  template <int kCount>
  __device__ __forceinline__ void post(const Step& step, float value) const {
    const uint32_t n = laneInWarp();
    if (grid_.blocks == 1) {
      if (n < uint32_t{kCount}) {
        shared().segments[n][threadIdx.x / kWarp] = value;
      }
      __syncthreads();
    } else if (n < uint32_t{kCount} && hasSegment() && step.ok()) {
      storeWhole(entryOf(n, segment_),
                 std::bit_cast<Vector>(RowPartials::Entry{value, round_, step.number()}));
    }
  }

  template <class Combine>
  __device__ __forceinline__ float readShared(uint32_t n, uint32_t level,
                                              const Combine& combine) const {
    const uint32_t warp = laneInWarp() % kMaxWarps;
    const float* row = &shared().segments[n][level * grid_.warps];
    return acrossWarp(warp < grid_.warps ? row[warp] : 0, combine, kMaxWarps);
  }

  // If a block of the team is late, it is waiting for a peer, and that block names the peer.
  template <class Combine>
  __device__ __forceinline__ float readPartials(Step& step, uint32_t n,
                                                const Combine& combine) const {
    float lower = 0;
    float upper = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < grid_.segments; first += kWarp) {
      RowPartials::Entry entry{};
      if (const uint32_t segment = first + laneInWarp(); segment < grid_.segments) {
        const auto arrived = [&] {
          entry = std::bit_cast<RowPartials::Entry>(loadWhole(entryOf(n, segment)));
          return entry.round == round_ && entry.step == step.number();
        };
        step.await(arrived, [] { return kSomePeer; });
      }
      const float part = acrossWarp(entry.value, combine);
      lower = first < 2 * kWarp ? combine(lower, part) : lower;
      upper = first < 2 * kWarp ? upper : combine(upper, part);
    }
    return combine(lower, upper);
  }

  const Group& group_;
  const RowGrid& grid_;
  uint32_t team_;
  uint32_t level_;
  uint32_t segment_;
  uint32_t round_ = 0;
};

}  // namespace car
