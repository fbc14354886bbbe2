// How a GEMM's product is cut into tiles, each of which is an allreduce of its own.
#pragma once

#include "plan/planner.h"

namespace car {

/// Each tile reads all of the weight again, so a tile is as large as it can be while two fit in the
/// heap. Tiles of 4 or 16 MiB are no faster.
inline constexpr size_t kTileBytes = 8 * kMiB;

struct TilePlan {
  /// `spec` describes the whole product. The GEMM's inner size is unused: ranks may differ in it.
  static TilePlan of(const Topology& topology, const AllreduceSpec& spec, int64_t allRows,
                     int64_t width);

  Schedule scheduleOf(const Topology& topology, const AllreduceSpec& tile) const;

  Route route;
  /// Each tile but the last has this many rows.
  int64_t rows;
  bool several;
};

}  // namespace car
