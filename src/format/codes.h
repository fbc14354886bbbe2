// A block's codes as a stream of bits, lowest first. Code i starts at bit i * kBits.
#pragma once

#include <cstdint>

#include "format/numeric.h"

namespace car {

inline constexpr int kBlockElements = 32;

template <int kBits>
class Codes {
 public:
  CAR_INLINE static Codes pack(const std::array<uint8_t, kBlockElements>& bytes) {
    const auto words = std::bit_cast<std::array<uint64_t, kBlockElements / 8>>(bytes);
    Codes codes;
    CAR_UNROLL
    for (int word = 0; word < kBlockElements / 8; ++word) {
      const uint64_t dense = closeGaps<4>(closeGaps<2>(closeGaps<1>(words[word])));
      CAR_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        codes.halves_[word][half] = static_cast<uint16_t>(dense >> (16 * half));
      }
    }
    return codes;
  }

  /// Returns `kCount` codes from `first` on. `kCount` is a power of two that divides `first`.
  template <int kCount>
  CAR_INLINE std::array<uint8_t, kCount> unpack(unsigned first) const {
    std::array<uint64_t, divideUp(kCount, 8)> words;
    CAR_UNROLL
    for (int word = 0; word < divideUp(kCount, 8); ++word) {
      uint64_t dense = 0;
      CAR_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        dense |= uint64_t{halves_[(first / 8) + word][half]} << (16 * half);
      }
      words[word] = openGaps<1>(openGaps<2>(openGaps<4>(dense))) >> (first % 8 * 8);
    }
    std::array<uint8_t, kCount> bytes;
    memcpy(&bytes, &words, kCount);
    return bytes;
  }

 private:
  /// Eight codes take this many 16-bit halves.
  static constexpr int kHalves = kBits / 2;

  // Returns a mask of the low `kGroup` codes in each lane of 2 * kGroup bytes.
  template <int kGroup>
  CAR_INLINE static constexpr uint64_t lowCodes() {
    uint64_t mask = 0;
    for (int lane = 0; lane < 64; lane += 16 * kGroup) {
      mask |= ((uint64_t{1} << (kGroup * kBits)) - 1) << lane;
    }
    return mask;
  }

  // Moves the upper group of codes down to the lower one, in each lane of 2 * kGroup bytes.
  template <int kGroup>
  CAR_INLINE static uint64_t closeGaps(uint64_t word) {
    constexpr uint64_t kLow = lowCodes<kGroup>();
    return kBits == 8 ? word : (word & kLow) | ((word & ~kLow) >> (kGroup * (8 - kBits)));
  }

  template <int kGroup>
  CAR_INLINE static uint64_t openGaps(uint64_t word) {
    constexpr uint64_t kLow = lowCodes<kGroup>();
    return kBits == 8 ? word : (word & kLow) | ((word & ~kLow) << (kGroup * (8 - kBits)));
  }

  uint16_t halves_[kBlockElements / 8][kHalves];
};

}  // namespace car
