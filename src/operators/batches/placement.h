// Checks which rank owns each shard of the tables, and finds where a shard's columns lie.
#pragma once

#include <vector>

#include "car/batches.h"
#include "format/hash.h"

namespace car {

using Sizes = std::vector<int64_t>;

struct Owners {
  /// Throws std::invalid_argument for bad lists.
  explicit Owners(const ShardPlacement& placement);

  /// Throws std::invalid_argument unless there is a batch for each rank.
  void checkWorldSize(int worldSize) const;

  void addTo(Digest& digest) const;

  int64_t shards() const { return std::ssize(owners); }
  int64_t ranks() const { return std::ssize(batches); }
  int64_t samples() const { return firstSamples.back(); }
  int64_t shardsOf(int64_t rank) const { return firstShards[rank + 1] - firstShards[rank]; }

  Sizes batches;
  Sizes owners;
  Sizes features;
  int64_t featureCount = 0;
  /// This lists the shards owner by owner, each owner's in the caller's order.
  Sizes byOwner;
  /// These have an entry for each rank, and then the end. The second counts within `byOwner`.
  Sizes firstSamples;
  Sizes firstShards;
};

/// A shard's rows or columns within its table.
struct Interval {
  auto operator<=>(const Interval&) const = default;

  int64_t begin;
  int64_t end;
};

/// Returns the size of each feature's table. Throws std::invalid_argument, naming `argument`,
/// unless the distinct intervals of its shards tile it.
Sizes checkedTableSizes(const Owners& owners, std::span<const Interval> intervals,
                        const char* argument);

/// Returns the intervals with these beginnings, which are 0 if there are none, and these sizes.
std::vector<Interval> checkedIntervals(const Owners& owners, std::span<const int64_t> begins,
                                       std::span<const int64_t> sizes, const char* arguments);

/// A sample's sums travel *packed*, owner by owner. The result has the features side by side.
struct Columns {
  struct Shard {
    int64_t inResult;
    int64_t inPacked;
    int64_t dim;
    int64_t feature;
  };

  Columns(const Owners& owners, const ShardColumns& given);

  void addTo(Digest& digest) const;

  int64_t widthOf(int64_t rank) const { return firstColumns[rank + 1] - firstColumns[rank]; }
  int64_t packedWidth() const { return firstColumns.back(); }

  /// Whether the result has the packed columns as they are.
  bool isPacked() const;

  /// These are in the order of the result. Those with the same columns are in their owners' order.
  std::vector<Shard> shards;
  /// This has each rank's first packed column, and then the end.
  Sizes firstColumns;
  int64_t width = 0;
};

}  // namespace car
