// The linear calls of the C++ API, with a quantized weight.

#include <algorithm>
#include <array>
#include <bit>

#include "rank.h"

namespace car::test {
namespace {

using Linears = OnRanks;
using Halves = std::vector<uint16_t>;
using Memory = std::shared_ptr<void>;
using testing::IsSubstring;

constexpr int64_t kColumns = 128;
constexpr std::array<int64_t, 2> kOutputShape{1, 8};
constexpr std::array<int64_t, 3> kScaleShape{8, 1, 2};

// All numbers here are exact in bfloat16.
uint16_t bitsOf(float value) {
  return std::bit_cast<uint32_t>(value) >> 16;
}

Halves halvesOf(const std::vector<float>& values) {
  Halves halves(values.size());
  std::ranges::transform(values, halves.begin(), bitsOf);
  return halves;
}

void multiply(const Matrix& input, const Matrix& weight, const TensorView& product) {
  const auto at = [](const Matrix& matrix, int64_t row, int64_t column) {
    const uint32_t bits =
        static_cast<const uint16_t*>(matrix.data)[(row * matrix.rowStride) + column];
    return std::bit_cast<float>(bits << 16);
  };
  for (int64_t i = 0; i < input.rows * weight.rows; ++i) {
    float sum = 0;
    for (int64_t k = 0; k < input.columns; ++k) {
      sum += at(input, i / weight.rows, k) * at(weight, i % weight.rows, k);
    }
    static_cast<uint16_t*>(product.data)[i] = bitsOf(sum);
  }
}

// The input picks column 1, where row n of the weight has the value (n + 4 - 3) / 2.
struct Layer {
  explicit Layer(const Rank& rank) {
    Halves picks(kColumns);
    picks[1] = bitsOf(1);
    std::vector<uint8_t> codes(8 * kColumns / 2, 0x21);
    Halves pairs;
    for (int row = 0; row < 8; ++row) {
      codes[row * kColumns / 2] = (row + 4) << 4;
      pairs.insert(pairs.end(), {bitsOf(0.5), bitsOf(3)});
    }
    memory = {rank.upload(picks), rank.upload(codes), rank.upload(pairs)};
    input = {memory[0].get(), DType::kBFloat16, false, 1, kColumns, kColumns};
    weight = {memory[1].get(), DType::kByte, false, 8, kColumns / 2, kColumns / 2};
    options = {.weightScale = TensorView{memory[2].get(), DType::kBFloat16, kScaleShape},
               .weightFormat = WeightFormat::kInt4,
               .cpuGemm = multiply};
  }

  std::array<Memory, 3> memory;
  Matrix input;
  Matrix weight;
  LinearOptions options;
};

TensorView rowIn(const Memory& memory) {
  return {memory.get(), DType::kBFloat16, kOutputShape};
}

TEST_P(Linears, ALocalCallDequantizesAndAddsTheBias) {
  run([](Rank& rank) {
    Layer layer(rank);
    const Memory output = rank.upload(Halves(8));
    const Memory bias = rank.upload(Halves(8, bitsOf(10)));
    layer.options.bias = rowIn(bias);
    const auto call = [&](Stream stream) {
      localLinear(rank.device, layer.input, layer.weight, rowIn(output), layer.options, stream);
    };
    rank.runInGraph(call);
    EXPECT_EQ(rank.download<uint16_t>(output, 8),
              halvesOf({10.5, 11, 11.5, 12, 12.5, 13, 13.5, 14}));
    const auto refusal = [&] { return thrownBy<std::invalid_argument>([&] { call(nullptr); }); };
    if (!rank.onGpu()) {
      layer.options.cpuGemm = nullptr;
      layer.options.multiplyOnCpu = [] {};
      EXPECT_PRED_FORMAT2(IsSubstring, "cpuGemm is needed", refusal());
    }
    layer.weight.columnStride = 2;
    EXPECT_PRED_FORMAT2(IsSubstring, "must be neighbours", refusal());
    layer.options.codec = Codec::kInt8;
    EXPECT_PRED_FORMAT2(IsSubstring, "codec must be none", refusal());
  });
}

TEST_P(Linears, ANormFollowsTheSumAndMayMeetAPeersPlainNorm) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    const Layer layer(rank);
    const Memory residual = rank.upload(halvesOf({3, -6, 1, -8, -1, -10, -3, -12}));
    const Memory gains = rank.upload(halvesOf({1, 2, 3, 4, 5, 6, 7, 8}));
    const TensorView normWeight{gains.get(), DType::kBFloat16, std::span(kOutputShape).last(1)};
    for (const bool asAllreduce : {false, true}) {
      const Memory normed = rank.upload(Halves(8));
      const Memory sums = rank.upload(Halves(8));
      const LinearNormOptions options{.linear = layer.options,
                                      .residual = rowIn(residual),
                                      .eps = 0,
                                      .asAllreduceRmsNorm = asAllreduce};
      const auto callWith = [&](const Memory& first) {
        communicator->linearRmsNorm(layer.input, layer.weight, normWeight, rowIn(first),
                                    rowIn(sums), options);
      };
      EXPECT_PRED_FORMAT2(IsSubstring, "normed overlaps weight",
                          thrownBy<std::invalid_argument>([&] { callWith(layer.memory[1]); }));
      if (asAllreduce && rank.index == 1) {
        const Memory product = rank.upload(halvesOf({0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4}));
        communicator->allreduceRmsNorm(rowIn(product), normWeight, rowIn(normed), rowIn(sums),
                                       {.residual = rowIn(residual), .eps = 0});
        communicator->check();
      } else {
        callWith(normed);
      }
      EXPECT_EQ(rank.download<uint16_t>(sums, 8), halvesOf({4, -4, 4, -4, 4, -4, 4, -4}));
      EXPECT_EQ(rank.download<uint16_t>(normed, 8), halvesOf({1, -2, 3, -4, 5, -6, 7, -8}));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Linears,
                         testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda}, {2})),
                         nameOf);

}  // namespace
}  // namespace car::test
