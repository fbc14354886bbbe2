#include "operators/linear/tiles.h"

#include <algorithm>

namespace car {
namespace {

// A multiple of this many rows is whole tiles of cuBLASLt's, and whole blocks of any codec.
constexpr int64_t kRowsInCut = 128;

}  // namespace

TilePlan TilePlan::of(const Topology& topology, const AllreduceSpec& spec, int64_t allRows,
                      int64_t width) {
  const auto rowBytes = static_cast<int64_t>(width * elementBytes(spec.dtype));
  const auto bytes = static_cast<size_t>(allRows * rowBytes);
  const Route route = fusedRoute(topology, bytes);
  if (route == Route::kCustom && bytes <= kTileBytes) {
    return {route, allRows, false};
  }
  // A tile's bias is the call's, so it must repeat with each row.
  if (topology.device == DeviceType::kCpu || topology.worldSize == 1 || route == Route::kNccl ||
      spec.biasCount > width) {
    return {schedule(topology, spec).route, allRows, false};
  }
  const int64_t rows =
      std::max(int64_t{kTileBytes} / rowBytes / kRowsInCut, int64_t{1}) * kRowsInCut;
  return {route, rows, rows < allRows};
}

Schedule TilePlan::scheduleOf(const Topology& topology, const AllreduceSpec& tile) const {
  if (route != Route::kCustom) {
    return schedule(topology, tile);
  }
  return customSchedule(topology, tile, several);
}

}  // namespace car
