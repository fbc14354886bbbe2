// The parts of the lookups' staged forms that the CPU and the GPU share.
#pragma once

#include "operators/embedding/embedding.h"

namespace car {

/// One call's local steps on bags.
class Pooling {
 public:
  virtual ~Pooling() = default;

  /// Sums this rank's rows in every bag.
  virtual void pool(const Sums& sums) = 0;

  /// Takes any means of the `count` samples from `first` on, and writes them to the output. `sums`
  /// starts with the first of those samples, and may be the output.
  virtual void finish(const std::byte* sums, int64_t first, int64_t count) = 0;
};

/// Each rank pools its own rows, and the ranks sum those parts.
void sumBags(const EmbeddingBags& call, Pooling& pooling, const Steps& steps);

/// One rank's rows of a table.
struct Extent {
  int64_t begin;
  int64_t end;
  int64_t rank;
};

/// The extents of a table's shards that have rows, in order.
using Tiling = std::vector<Extent>;

/// `extents` is ordered by rank, then by table. Throws std::invalid_argument at a gap or overlap.
std::vector<Tiling> checkedTilings(std::span<const Table> tables, std::span<const Extent> extents);

}  // namespace car
