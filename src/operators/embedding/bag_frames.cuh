// A warp pools a frame of the whole batch's sums into shared memory, and sends it from there.
#pragma once

#include "algorithms/frame_partition.cuh"
#include "algorithms/wires.cuh"
#include "operators/embedding/index_checks.cuh"
#include "operators/embedding/pooling.cuh"

namespace car {

/// Some elements of the whole batch's sums, which fill at most a frame.
struct SumRange {
  int64_t first;
  int count;
};

/// The kernel must have the grid of `launchFor`. Whole warps make all calls.
template <class Wire>
class FramePool : public Pool {
 public:
  struct alignas(kVectorBytes) Room {
    float frame[Wire::kElements];
    WarpPicks picks;
  };

  /// This many warps fit in every GPU's shared memory, beside the tables and a codec's own.
  static constexpr uint32_t kMostWarps = std::min<uint32_t>(
      ((97 * kKiB) - sizeof(SomeTables) - Wire::kSharedBytes) / sizeof(Room), kMaxWarps);
  static constexpr int kMostSharedBytes = kMostWarps * sizeof(Room);

  using Pool::Pool;

  /// Returns the partition's grid, with a Room of dynamic shared memory for each warp.
  static Launch launchFor(const FramePartition& partition, const Group& group, Stream stream) {
    Launch how = partition.launch(group, stream);
    how.sharedBytes = partition.warps * sizeof(Room);
    return how;
  }

  __device__ static Reduction reduction() { return {DType::kFloat32, ReduceOp::kSum, {}}; }
  __device__ static float* buffer() { return room().frame; }

  __device__ static LocalSpan spanOf(float* data, const SumRange& range) {
    return {reinterpret_cast<std::byte*>(data), static_cast<uint32_t>(range.count * sizeof(float))};
  }

  __device__ __forceinline__ typename Wire::Fragment load(const SumRange& range,
                                                          IndexChecker& checker) const {
    forEachUnit(range, [&](const Unit& unit, bool active, float* place, int begin, int end) {
      storeElements(place, sum<float>(unit, active, room().picks, checker), begin, end);
    });
    return Wire::send(spanOf(buffer(), range), reduction(), 0);
  }

  /// Calls `body(unit, active, its place in the buffer, begin, end)`. The unit's columns from
  /// `begin` up to `end` are in the range.
  template <class Body>
  __device__ __forceinline__ void forEachUnit(const SumRange& range, const Body& body) const {
    const int64_t last = unitWith(range.first + range.count - 1);
    __syncwarp();
    for (int64_t first = unitWith(range.first); first <= last; first += kWarp) {
      const bool active = first + laneInWarp() <= last;
      const Unit unit = unitBySample(active ? first + laneInWarp() : last);
      const auto at = static_cast<int>(firstElementOf(unit) - range.first);
      body(unit, active, buffer() + at, -at, active ? min(unit.columns(), range.count - at) : 0);
    }
    __syncwarp();
  }

 private:
  __device__ static Room& room() {
    extern __shared__ Vector rooms[];  // NOLINT(readability-redundant-declaration)
    return reinterpret_cast<Room*>(rooms)[threadIdx.x / kWarp];
  }
};

}  // namespace car
