// The report of a bad index or offset, which a kernel or the host writes, and its error message.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace car {

/// The report is made of whole words, since a kernel hands it to the host word by word.
struct BadIndex {
  /// From kLength on, all ranks learn of one rank's fault: in a jagged all-to-all, or, for the last
  /// two, in a pooled lookup.
  enum class About : uint64_t {  // NOLINT(performance-enum-size)
    kIndex,
    kOffset,
    kExpertRow,
    kLength,
    kLengths,
    kSentIndex,
    kCapacity,
    kOwnersIndex,
    kOwnersOffset,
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

struct BadIndexError : std::out_of_range {
  explicit BadIndexError(const BadIndex& report);

  BadIndex badIndex;
};

/// A bad index that only this rank has. It has made its call all the same, which is thus no
/// refusal.
struct OwnBadIndex : BadIndexError {
  using BadIndexError::BadIndexError;
};

/// Throws a BadIndexError, which for an expert's row is an OwnBadIndex.
[[noreturn]] void throwBadIndex(const BadIndex& badIndex);

}  // namespace car
