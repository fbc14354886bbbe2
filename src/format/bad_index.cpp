#include "format/bad_index.h"

#include "format/text.h"

namespace car {
namespace {

std::string describe(const BadIndex& badIndex) {
  using About = BadIndex::About;
  const auto& [about, value, position, limit, rank] = badIndex;
  switch (about) {
    case About::kIndex:
      return concat("indices has ", value, " at position ", position, ", but num_rows is ", limit,
                    "; out_of_range='zero' reads such a row as zeros");
    case About::kExpertRow:
      return concat("rows has ", value, " at position ", position, ", but expert_out has ", limit,
                    " rows; -1 stands for none");
    case About::kLength:
      return concat("the lengths of rank ", rank, " have ", value, " at position ", position,
                    ", and cannot be negative");
    case About::kLengths:
      return concat("the lengths of rank ", rank, " add up to ",
                    value > limit ? "more than" : concat("only ", value, " of"), " its ", limit,
                    " indices");
    case About::kSentIndex:
      return concat("the indices of rank ", rank, " have ", value, " at position ", position,
                    ", but that feature's table has ", limit, " rows");
    case About::kCapacity:
      return concat("rank ", rank, " would get ", value, " indices, but the capacity is ", limit);
    case About::kOwnersIndex:
      return concat("on rank ", rank, ", indices has ", value, " at position ", position,
                    ", but that shard has ", limit, " rows");
    case About::kOwnersOffset:
    case About::kOffset:
      break;
  }
  return concat(about == About::kOffset ? "" : concat("on rank ", rank, ", "), "offsets has ",
                value, " at position ", position,
                "; they must start at 0, never decrease, and stay within the ", limit, " indices");
}

}  // namespace

BadIndexError::BadIndexError(const BadIndex& report)
    : std::out_of_range(describe(report)), badIndex(report) {}

void throwBadIndex(const BadIndex& badIndex) {
  if (badIndex.about == BadIndex::About::kExpertRow) {
    throw OwnBadIndex(badIndex);
  }
  throw BadIndexError(badIndex);
}

}  // namespace car
