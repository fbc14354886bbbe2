// Lookups in tables whose rows are spread over the ranks, in host memory.
//
// Each opens with an exchange of the shards' extents, and throws std::invalid_argument on all ranks
// if those leave a gap or overlap.
#pragma once

#include "collective/steps.h"
#include "format/bags.h"
#include "format/table_row.h"

namespace car {

/// Calls whose arguments have been checked. Outputs are dense.
struct Embedding {
  Table table;
  Elements indices;
  Layout output;
};

struct EmbeddingBags {
  std::vector<Table> tables;
  Bags bags;
  Layout output;
  BagMode mode;
  Codec codec;
  bool scatter;
};

/// Each row's owner sends it as it is stored, and every rank unpacks it.
void lookUp(const Embedding& call, Steps& steps);

/// Each rank pools its own rows, and the ranks sum those parts.
void lookUp(const EmbeddingBags& call, Steps& steps);

}  // namespace car
