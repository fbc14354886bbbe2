// The hash mixer of all checksums and digests. Ranks compare those, so it is part of the protocol.
#pragma once

#include "format/numeric.h"

namespace car {

/// These odd multipliers spread a word's low bits over its high ones.
inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
inline constexpr uint64_t kMixMultiplier = 0xd6e8feb86659fd93;

/// Does one round of multiply and xorshift, on a word of 32 or 64 bits.
template <class Word>
CAR_INLINE constexpr Word mix(Word word, std::type_identity_t<Word> multiplier) {
  word *= multiplier;
  return word ^ (word >> (sizeof(Word) == sizeof(uint64_t) ? 32 : 15));
}

/// Hashes a sequence of numbers, such as the options that have no field in a call's signature. Each
/// number is mixed with its position alone, so that none waits for the one before.
class Digest {
 public:
  template <class... Numbers>
  void add(Numbers... numbers) {
    (addOne(static_cast<uint64_t>(numbers)), ...);
  }

  uint64_t value() const { return mix(sum_, 1); }

 private:
  void addOne(uint64_t number) {
    position_ += kGoldenRatio;
    sum_ += mix(number ^ position_, kMixMultiplier) * kMixMultiplier;
  }

  uint64_t position_ = 0;
  uint64_t sum_ = 0;
};

template <class... Numbers>
uint64_t digestOf(Numbers... numbers) {
  Digest digest;
  digest.add(numbers...);
  return digest.value();
}

}  // namespace car
