// The report of a bad index or offset, which a kernel or the host writes, and its error message.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace car {

/// The report is made of whole words, since a kernel hands it to the host word by word.
struct BadIndex {
  /// The last four are of a jagged all-to-all, in which all ranks learn of one rank's fault.
  enum class About : uint64_t {  // NOLINT(performance-enum-size)
    kIndex,
    kOffset,
    kExpertRow,
    kLength,
    kLengths,
    kSentIndex,
    kCapacity,
  };

  About about;
  int64_t value;
  int64_t position;
  /// The limit is the number of rows for an index or a row, and otherwise that of indices.
  int64_t limit;
  int64_t rank = 0;
};

/// A report, or none if all its words are 0.
struct Finding {
  int64_t isBad;
  BadIndex badIndex;
};

/// A bad index that only this rank has. It has made its call all the same, which is thus no
/// refusal.
struct OwnBadIndex : std::out_of_range {
  using std::out_of_range::out_of_range;
};

/// Throws std::out_of_range, with a message that describes the report. For an expert's row, that is
/// an OwnBadIndex.
[[noreturn]] void throwBadIndex(const BadIndex& badIndex);

}  // namespace car
