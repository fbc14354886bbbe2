// The lossless codec's form of 32 bfloat16 numbers, for both host and device. It is never stored.
//
// A number keeps a byte with its sign and fraction. Its exponent becomes 4 bits, which count up
// from a base that the block shares. The code 0 is for the exponent 0, so zeros fit beside any
// number. A block whose other exponents span more than 15 values stays raw.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "format/numeric.h"

namespace car {

struct LosslessBlock {
  static constexpr int kElements = 32;
  /// Each word has two numbers.
  using Words = std::array<uint32_t, kElements / 2>;

  /// A block that is not raw has only this many words.
  static constexpr int kPackedWords = 12;
  static constexpr uint8_t kRaw = 0;

  CAR_INLINE static LosslessBlock encode(const Words& numbers) {
    const auto at = [&](int i) { return numbers[i / 2] >> (i % 2 * 16); };
    const auto exponentAt = [&](int i) { return at(i) >> kFractionBits & 0xffU; };
    uint32_t highest = kLevels;
    CAR_UNROLL
    for (int i = 0; i < kElements; ++i) {
      highest = std::max(highest, exponentAt(i));
    }
    const uint32_t base = highest - kLevels;
    LosslessBlock packed{{}, static_cast<uint8_t>(base + 1)};
    bool fits = true;
    CAR_UNROLL
    for (int i = 0; i < kElements; ++i) {
      const uint32_t exponent = exponentAt(i);
      fits &= exponent == 0 || exponent > base;
      packed.words[i / 4] |= ((at(i) >> 8 & 0x80U) | (at(i) & 0x7fU)) << (i % 4 * 8);
      packed.words[kByteWords + (i / 8)] |= (std::max(exponent, base) - base) << (i % 8 * 4);
    }
    return fits ? packed : LosslessBlock{numbers, kRaw};
  }

  CAR_INLINE Words decode() const {
    Words numbers{};
    CAR_UNROLL
    for (int i = 0; i < kElements; ++i) {
      const uint32_t byte = words[i / 4] >> (i % 4 * 8);
      const uint32_t code = words[kByteWords + (i / 8)] >> (i % 8 * 4) & kLevels;
      const uint32_t exponent = code == 0 ? 0 : code + header - 1;
      numbers[i / 2] |= ((byte & 0x80U) << 8 | exponent << kFractionBits | (byte & 0x7fU))
                        << (i % 2 * 16);
    }
    return header == kRaw ? words : numbers;
  }

  Words words;
  /// This is kRaw, or 1 plus the base of the exponents.
  uint8_t header;

 private:
  static constexpr int kFractionBits = 7;
  static constexpr uint32_t kLevels = 15;
  static constexpr int kByteWords = kElements / 4;
};

}  // namespace car
