// The report of a bad index or offset, which a kernel or the host writes, and its error message.
#pragma once

#include <cstdint>

namespace car {

/// The report is made of whole words, since a kernel hands it to the host word by word.
struct BadIndex {
  enum class About : uint64_t { kIndex, kOffset };  // NOLINT(performance-enum-size)

  About about;
  int64_t value;
  int64_t position;
  /// The limit is the table's number of rows for an index, and the number of indices for an offset.
  int64_t limit;
};

/// Throws std::out_of_range, with a message that describes the report.
[[noreturn]] void throwBadIndex(const BadIndex& badIndex);

}  // namespace car
