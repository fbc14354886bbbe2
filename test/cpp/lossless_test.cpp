// The lossless codec's blocks give back every bit, and are packed whenever they can be.

#include "format/lossless.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>

namespace car {
namespace {

using Numbers = std::array<uint16_t, LosslessBlock::kElements>;

constexpr int kFractionBits = 7;

// Returns whether the block was packed. The words that would not travel are spoiled on the way.
bool expectRoundTrip(const Numbers& numbers) {
  LosslessBlock block = LosslessBlock::encode(std::bit_cast<LosslessBlock::Words>(numbers));
  const bool isPacked = block.header != LosslessBlock::kRaw;
  if (isPacked) {
    std::fill(block.words.begin() + LosslessBlock::kPackedWords, block.words.end(), ~0U);
  }
  EXPECT_EQ(std::bit_cast<Numbers>(block.decode()), numbers);
  return isPacked;
}

TEST(Lossless, PacksAnyNumberAmongZeros) {
  for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    Numbers numbers{};
    numbers[bits % numbers.size()] = bits;
    numbers[(bits + 1) % numbers.size()] = 0x8000;
    ASSERT_TRUE(expectRoundTrip(numbers)) << bits;
  }
}

TEST(Lossless, StaysRawJustIfTheExponentsSpanMoreThanFifteenValues) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test is seeded.
  for (uint32_t highest = 1; highest < 256; ++highest) {
    for (uint32_t lowest = 1; lowest <= highest; ++lowest) {
      const auto numberWith = [&](uint32_t exponent) {
        return static_cast<uint16_t>((random() & 0x807fU) | exponent << kFractionBits);
      };
      Numbers numbers;
      std::ranges::generate(numbers, [&] {
        return numberWith(random() % 8 == 0 ? 0 : lowest + (random() % (highest - lowest + 1)));
      });
      numbers[0] = numberWith(lowest);
      numbers[1] = numberWith(highest);
      std::ranges::shuffle(numbers, random);
      ASSERT_EQ(expectRoundTrip(numbers), highest - lowest < 15) << lowest << " to " << highest;
    }
  }
}

}  // namespace
}  // namespace car
