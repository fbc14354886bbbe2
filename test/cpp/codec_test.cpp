#include "car/codec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "compute/cpu_compute.h"
#include "format/codec.h"
#include "rank.h"

namespace car::test {
namespace {

using Bytes = std::vector<std::byte>;

std::vector<float> randomFloats(int64_t count, int seed) {
  std::seed_seq sequence{seed};
  std::mt19937 random(sequence);
  std::cauchy_distribution<float> heavyTailed;
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return heavyTailed(random); });
  return values;
}

std::vector<float> roundTripOnCpu(Codec codec, std::vector<float> values) {
  const std::array sizes{static_cast<int64_t>(values.size())};
  const TensorView tensor{values.data(), DType::kFloat32, sizes};
  Bytes codes(encodedBytes(codec, sizes[0]));
  encode({}, codec, tensor, codes.data());
  decode({}, codec, codes.data(), tensor);
  return values;
}

TEST(Codec, Float8RoundsToNearestEvenAndSaturates) {
  const auto valueOf = [](int code) {
    return std::ldexp(static_cast<float>((code % 8) + (code >= 8 ? 8 : 0)),
                      std::max(code / 8, 1) - 10);
  };
  for (int code = 0; code < 0x7e; ++code) {
    const float tie = (valueOf(code) + valueOf(code + 1)) / 2;
    ASSERT_EQ(fromFloat8(code | 0x80), -valueOf(code));
    ASSERT_EQ(toFloat8(-valueOf(code)), code | 0x80);
    ASSERT_EQ(toFloat8(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(toFloat8(tie), code + (code % 2));
    ASSERT_EQ(toFloat8(std::nextafter(tie, INFINITY)), code + 1);
  }
  EXPECT_EQ(fromFloat8(toFloat8(1e9F)), 448);
}

TEST(Codec, EveryVectorLevelGivesTheSameBits) {
  if (bestVectorLevel() == VectorLevel::kBaseline) {
    GTEST_SKIP() << "this processor has only the baseline level";
  }
  constexpr int64_t kCount = 3001;
  const std::vector<float> input = randomFloats(kCount, 1);
  const auto resultAt = [&](int level, Codec codec) {
    CpuCompute compute(static_cast<VectorLevel>(level));
    Bytes codes(codeBytes(codec, kCount));
    std::vector<float> output(kCount);
    const auto* elements = reinterpret_cast<const std::byte*>(input.data());
    compute.encode(codec, DType::kFloat32, elements, codes.data(), kCount);
    const std::array<const std::byte*, 3> sources{codes.data(), codes.data(), codes.data()};
    compute.reduceCodes(codec, sources, codes.data(), kCount,
                        {DType::kFloat32, ReduceOp::kSum, {}});
    compute.decode(codec, DType::kFloat32, codes.data(),
                   reinterpret_cast<std::byte*>(output.data()), kCount, {elements, 37, 5});
    return std::pair(codes, output);
  };
  for (const Codec codec : kCodecs) {
    for (int level = 1; level <= static_cast<int>(bestVectorLevel()); ++level) {
      EXPECT_TRUE(resultAt(level, codec) == resultAt(0, codec)) << name(codec) << " at " << level;
    }
  }
}

TEST(Codec, RefusesWhatItCannotTake) {
  alignas(kVectorBytes) std::array<float, 64> memory{};
  const std::array<int64_t, 1> sizes{8};
  const std::array<int64_t, 1> strides{2};
  const auto refusal = [&](const TensorView& input, void* codes) {
    return thrownBy<std::invalid_argument>([&] { encode({}, Codec::kInt4, input, codes); });
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "input must be dense",
                      refusal({memory.data(), DType::kFloat32, sizes, strides}, &memory[32]));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "codes must",
                      refusal({memory.data(), DType::kFloat32, sizes}, &memory[33]));
}

void expectCodedSum(Rank& rank, Communicator& communicator, Codec codec, int64_t count) {
  std::vector<float> sum(count);
  for (int peer = 0; peer < rank.worldSize; ++peer) {
    std::ranges::transform(sum, roundTripOnCpu(codec, randomFloats(count, peer)), sum.begin(),
                           std::plus());
  }
  const std::array sizes{count};
  for (const Algorithm algorithm : {Algorithm::kOneShot, Algorithm::kTwoShot}) {
    const auto data = rank.upload(randomFloats(count, rank.index));
    const TensorView tensor{data.get(), DType::kFloat32, sizes};
    communicator.allreduce(tensor, tensor, {.algorithm = algorithm, .codec = codec});
    communicator.check();
    EXPECT_TRUE(rank.download<float>(data, count) == roundTripOnCpu(codec, sum))
        << name(codec) << ", " << name(algorithm) << ", " << count << " elements";
  }
}

using Codecs = OnRanks;

TEST_P(Codecs, AnAllreduceIsTheSumOfRoundTrips) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    for (const Codec codec : kCodecs) {
      expectCodedSum(rank, *communicator, codec, 100);
      expectCodedSum(rank, *communicator, codec, 70001);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Codecs,
                         testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda}, {3})),
                         nameOf);

}  // namespace
}  // namespace car::test
