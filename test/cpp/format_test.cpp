#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <random>

#include "compute/cpu_compute.h"
#include "format/element.h"

namespace car {
namespace {

// The value of a 16-bit float with `fractionBits`, by the definition. All-ones exponents count as
// ordinary ones, which is where rounding to infinity begins.
double decode(uint32_t bits, int fractionBits) {
  const int bias = (1 << (14 - fractionBits)) - 1;
  const auto exponent = static_cast<int>(bits >> fractionBits);
  const uint32_t fraction = bits & ((1U << fractionBits) - 1);
  return std::ldexp(fraction + (exponent > 0 ? 1U << fractionBits : 0),
                    std::max(exponent, 1) - bias - fractionBits);
}

template <class T>
void expectNearestEven(int fractionBits) {
  const uint32_t infinity = 0x7fffU >> fractionBits << fractionBits;
  for (uint32_t bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(decode(bits, fractionBits));
    const auto tie = static_cast<float>((value + decode(bits + 1, fractionBits)) / 2);
    ASSERT_EQ(widen(T{static_cast<uint16_t>(bits)}), value);
    ASSERT_EQ(narrow<T>(-value).bits, bits | 0x8000U);
    ASSERT_EQ(narrow<T>(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(tie).bits, bits + (bits % 2));
    ASSERT_EQ(narrow<T>(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(widen(narrow<T>(INFINITY)), INFINITY);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(std::bit_cast<float>(0x7f800001U)))));
}

TEST(Format, Float16RoundsToNearestEven) {
  expectNearestEven<Float16>(10);
}

TEST(Format, BFloat16RoundsToNearestEven) {
  expectNearestEven<BFloat16>(7);
}

TEST(Format, LayoutMergesDimensionsAndKeepsLogicalOrder) {
  float data = 0;
  const std::array<int64_t, 4> sizes{2, 1, 3, 4};
  const std::array<int64_t, 4> strides{1, 99, 8, 2};
  const Layout layout({&data, DType::kFloat32, sizes, strides}, "input");
  EXPECT_EQ(layout.dims, 2);
  for (int64_t i = 0; i < 24; ++i) {
    EXPECT_EQ(layout.offsetOf(i), (i / 12) + (i / 4 % 3 * 8) + (i % 4 * 2));
  }
}

TEST(CpuCompute, EveryVectorLevelGivesTheSameBits) {
  constexpr int64_t kCount = 3001;
  std::seed_seq seed{1};
  std::mt19937_64 random(seed);
  std::array<std::vector<uint64_t>, 3> inputs;
  std::vector<const std::byte*> sources;
  for (auto& input : inputs) {
    // A clear bit in each exponent keeps out NaNs, whose payloads may differ.
    std::generate_n(std::back_inserter(input), kCount,
                    [&] { return random() & 0xbfffbfffbfffbfff; });
    sources.push_back(reinterpret_cast<std::byte*>(input.data()));
  }
  const auto resultAt = [&](int level, const Reduction& reduction) {
    std::vector<uint64_t> result(kCount);
    CpuCompute(static_cast<VectorLevel>(level))
        .reduce(sources, reinterpret_cast<std::byte*>(result.data()), kCount, reduction);
    return result;
  };
  if (bestVectorLevel() == VectorLevel::kBaseline) {
    GTEST_SKIP() << "this processor has only the baseline level";
  }
  for (const DType dtype : kDTypes) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAvg, ReduceOp::kMax, ReduceOp::kMin}) {
      const Reduction reduction{dtype, op, {sources[1], 37, 5}};
      for (int level = 1; level <= static_cast<int>(bestVectorLevel()); ++level) {
        EXPECT_TRUE(resultAt(level, reduction) == resultAt(0, reduction))
            << name(dtype) << " " << name(op) << " at level " << level;
      }
    }
  }
}

}  // namespace
}  // namespace car
