// How a GEMM's product is cut into tiles, each of which is an allreduce of its own.
#pragma once

#include "plan/planner.h"

namespace car {

/// Each tile reads all of the weight again, so they are as large as two of them have room to be.
inline constexpr size_t kTileBytes = 8 * kMiB;

struct TilePlan {
  /// `spec` is that of the whole product. The GEMM's inner size has no say, since ranks may differ
  /// in it.
  static TilePlan of(const Topology& topology, const AllreduceSpec& spec, int64_t allRows,
                     int64_t width);

  Schedule scheduleOf(const Topology& topology, const AllreduceSpec& tile) const;

  Route route;
  /// Of each tile but the last.
  int64_t rows;
  bool several;
};

}  // namespace car
