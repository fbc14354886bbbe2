// The arguments of the exchanges between ranks that each have a batch of their own, and the ranks
// that own the shards of its tables. docs/batches.md has their results.
#pragma once

#include "car/tables.h"

namespace car {

/// All ranks pass the same lists. Each but `batchSizes` has an entry for every shard of a table.
struct ShardPlacement {
  /// This has each rank's count of samples.
  std::span<const int64_t> batchSizes;
  std::span<const int64_t> owners;
  /// This names the feature whose table the shard is part of. If empty, shard i serves feature i.
  std::span<const int64_t> features{};
};

/// The rows of each shard. If the last two lists are empty, every shard has all rows of its table.
struct ShardRows {
  /// This has an entry for each feature.
  std::span<const int64_t> tableRows;
  std::span<const int64_t> offsets{};
  std::span<const int64_t> counts{};
};

/// The columns of each shard, within its table. If `offsets` is empty, all shards start at 0.
struct ShardColumns {
  std::span<const int64_t> dims;
  std::span<const int64_t> offsets{};
};

/// Bags of indices, feature by feature and then sample by sample.
struct JaggedInput {
  TensorView lengths;
  TensorView indices;
  /// There is one floating weight for each index.
  std::optional<TensorView> weights{};
  /// Whether `indices` may go on after the last bag.
  bool isPadded = false;
};

/// An owner's bags, shard by shard, then rank by rank, and then sample by sample. The tensors are
/// dense. `offsets` ends with the end of the last bag, and has the dtype of `indices`, whose size
/// is the capacity and is the same on all ranks.
struct JaggedOutput {
  TensorView offsets;
  TensorView indices;
  std::optional<TensorView> weights{};
};

struct PooledOptions {
  Codec codec = Codec::kNone;
  /// Whether the columns go back to their owners, as gradients do.
  bool reverse = false;
};

struct PooledLookupOptions {
  std::optional<TensorView> weights{};
  /// This has a mode for each feature. If it is empty, all bags are sums.
  std::span<const BagMode> modes{};
  /// A mean needs the lengths of this rank's own bags, as in its JaggedInput.
  std::optional<TensorView> lengths{};
  Codec codec = Codec::kNone;
};

/// Returns the width of a sample's pooled sums. Throws std::invalid_argument for bad lists.
int64_t pooledWidth(const ShardPlacement& placement, const ShardColumns& columns);

}  // namespace car
