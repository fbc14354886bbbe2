// The arguments of the collectives that cut a tensor into parts. docs/collectives.md has their
// results.
#pragma once

#include "car/types.h"

namespace car {

/// Each rank's size along a dimension. If it is empty, all ranks have the same size.
using Splits = std::span<const int64_t>;

struct ReduceScatterOptions {
  /// A negative dimension counts from the end.
  int dim = 0;
  Splits splits{};
  ReduceOp op = ReduceOp::kSum;
  Codec codec = Codec::kNone;
};

struct AllGatherOptions {
  int dim = 0;
  Splits splits{};
  Codec codec = Codec::kNone;
};

/// An all-to-all splits the first dimension. Either every rank gives at least one of the two lists
/// of splits, or no rank gives any.
struct AllToAllOptions {
  /// These are the sizes that this rank receives from each rank, and that it sends to each.
  Splits outputSplits{};
  Splits inputSplits{};
  Codec codec = Codec::kNone;
};

}  // namespace car
