// Division by a number that the host knows. A real division would delay a small call's first load.
#pragma once

#include <cstdint>

#include "format/numeric.h"

namespace car {

/// The quotient is exact while the number times the divisor fits in half a Word.
template <class Word>
struct Divisor {
  static constexpr int kBits = 4 * sizeof(Word);

  explicit Divisor(uint32_t divisor) : inverse(divideUp<Word>(Word{1} << kBits, divisor)) {}

  __device__ uint32_t divide(uint32_t number) const { return number * inverse >> kBits; }

  Word inverse;
};

}  // namespace car
