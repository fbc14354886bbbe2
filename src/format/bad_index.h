// A bad index or offset: a record that a kernel or the host writes, and its words for people.
#pragma once

#include <cstdint>

namespace car {

/// Made of whole words, since a kernel hands it to the host word by word.
struct BadIndex {
  enum class About : uint64_t { kIndex, kOffset };  // NOLINT(performance-enum-size)

  About about;
  int64_t value;
  int64_t position;
  /// How many rows the table has, or how many indices there are.
  int64_t limit;
};

/// Throws std::out_of_range.
[[noreturn]] void throwBadIndex(const BadIndex& badIndex);

}  // namespace car
