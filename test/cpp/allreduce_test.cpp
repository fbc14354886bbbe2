#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "rank.h"

namespace car::test {
namespace {

using Allreduce = OnRanks;
using Bytes = std::vector<std::byte>;

constexpr std::array kAlgorithms{Algorithm::kAuto, Algorithm::kOneShot, Algorithm::kTwoShot};

// The values are small integers, so every dtype holds them and their sums exactly, in any order.
int valueAt(int rank, int64_t index) {
  return static_cast<int>(((index * 7) + (index / 19) + (rank * ((index % 5) + 3))) % 23) - 11;
}

Bytes encode(DType dtype, int64_t count, const std::function<double(int64_t)>& value) {
  Bytes bytes;
  const auto append = [&](auto element) {
    const auto raw = std::bit_cast<std::array<std::byte, sizeof(element)>>(element);
    bytes.insert(bytes.end(), raw.begin(), raw.end());
  };
  for (int64_t i = 0; i < count; ++i) {
    const double number = value(i);
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(number));
    const uint32_t half = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
    switch (dtype) {
      case DType::kFloat32:
        append(bits);
        break;
      case DType::kFloat16:
        append(static_cast<uint16_t>(number == 0 ? 0 : half));
        break;
      case DType::kBFloat16:
        append(static_cast<uint16_t>(bits >> 16));
        break;
      case DType::kFloat64:
        append(number);
        break;
      case DType::kInt32:
        append(static_cast<int32_t>(number));
        break;
      default:
        append(static_cast<int64_t>(number));
        break;
    }
  }
  return bytes;
}

int reduced(ReduceOp op, int worldSize, int64_t index) {
  int result = valueAt(0, index);
  for (int rank = 1; rank < worldSize; ++rank) {
    const int next = valueAt(rank, index);
    const int extreme = op == ReduceOp::kMax ? std::max(result, next) : std::min(result, next);
    result = op == ReduceOp::kSum ? result + next : extreme;
  }
  return result;
}

// The call is in place for odd counts, and has a bias unless the count is a multiple of 3.
void expectRight(Rank& rank, Communicator& communicator, DType dtype, int64_t count,
                 AllreduceOptions options) {
  const std::array sizes{count};
  const Bytes mine = encode(dtype, count, [&](int64_t i) { return valueAt(rank.index, i); });
  const auto biasAt = [&](int64_t i) { return count % 3 == 0 ? 0 : valueAt(99, i); };
  const auto input = rank.upload(mine);
  const auto output = count % 2 == 1 ? input : rank.allocate(mine.size());
  const auto bias = rank.upload(encode(dtype, count, biasAt));
  if (count % 3 != 0) {
    options.bias = TensorView{bias.get(), dtype, sizes};
  }
  communicator.allreduce({input.get(), dtype, sizes}, {output.get(), dtype, sizes}, options);
  communicator.check();
  const Bytes expected = encode(
      dtype, count, [&](int64_t i) { return reduced(options.op, rank.worldSize, i) + biasAt(i); });
  EXPECT_TRUE(rank.download<std::byte>(output, mine.size()) == expected)
      << name(dtype) << ", " << count << " elements, " << name(options.op) << ", "
      << name(options.algorithm);
}

void expectEveryKindOfCall(Rank& rank, Communicator& communicator) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64,
                            DType::kInt32, DType::kInt64}) {
    for (const Algorithm algorithm : kAlgorithms) {
      expectRight(rank, communicator, dtype, 129, {ReduceOp::kMax, algorithm});
      expectRight(rank, communicator, dtype, 4096, {ReduceOp::kMin, algorithm});
      expectRight(rank, communicator, dtype, 70001, {ReduceOp::kSum, algorithm});
    }
  }
  for (const int64_t count : {0, 1, 7, 300000}) {
    for (const Algorithm algorithm : kAlgorithms) {
      expectRight(rank, communicator, DType::kFloat32, count, {ReduceOp::kSum, algorithm});
    }
  }
}

void expectRankOrder(Rank& rank, Communicator& communicator, int64_t count) {
  const auto valueOf = [](int index) { return std::array{1e8F, 1.0F, -1e8F, 1.0F}[index % 4]; };
  float expected = valueOf(0);
  for (int peer = 1; peer < rank.worldSize; ++peer) {
    expected += valueOf(peer);
  }
  expected /= static_cast<float>(rank.worldSize);
  const std::array sizes{count};
  const auto data = rank.upload(std::vector(count, valueOf(rank.index)));
  const TensorView tensor{data.get(), DType::kFloat32, sizes};
  communicator.allreduce(tensor, tensor, {.op = ReduceOp::kAvg});
  EXPECT_TRUE(rank.download<float>(data, count) == std::vector(count, expected)) << count;
}

// Rank 0 passes a transposed matrix, and all others memory that their peers read in place.
void expectLogicalOrder(Rank& rank, Communicator& communicator) {
  constexpr int64_t kRows = 24;
  constexpr int64_t kColumns = 50;
  constexpr std::array kSizes{kRows, kColumns};
  const std::array strides =
      rank.index == 0 ? std::array<int64_t, 2>{1, kRows} : std::array<int64_t, 2>{kColumns, 1};
  std::vector<int32_t> mine(kRows * kColumns);
  std::vector<int32_t> expected(mine.size());
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    const int64_t offset = (i / kColumns * strides[0]) + (i % kColumns * strides[1]);
    mine[offset] = valueAt(rank.index, i);
    expected[offset] = reduced(ReduceOp::kSum, rank.worldSize, i);
  }
  const auto memory = communicator.allocate(mine.size() * sizeof(int32_t));
  const TensorView tensor{memory.get(), DType::kInt32, kSizes, strides};
  for (const Algorithm algorithm : kAlgorithms) {
    rank.copy(memory.get(), mine.data(), mine.size() * sizeof(int32_t));
    communicator.allreduce(tensor, tensor, {.algorithm = algorithm});
    EXPECT_TRUE(rank.download<int32_t>(memory, mine.size()) == expected) << name(algorithm);
  }
}

// One communicator serves all cases, since setting one up on a GPU takes seconds.
TEST_P(Allreduce, CustomRouteEqualsTheReference) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    expectEveryKindOfCall(rank, *communicator);
    expectRankOrder(rank, *communicator, 100);
    expectRankOrder(rank, *communicator, 200000);
    expectLogicalOrder(rank, *communicator);
    EXPECT_EQ(communicator->stats().nccl.calls, 0U);
  });
}

INSTANTIATE_TEST_SUITE_P(, Allreduce,
                         testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda},
                                                      {1, 2, 3, 4, 8})),
                         nameOf);

using Threshold = OnRanks;

TEST_P(Threshold, LargeMessagesGoToNccl) {
  run([](Rank& rank) {
    for (const bool deterministic : {false, true}) {
      const auto communicator = rank.connect({.maxBytes = 4096, .deterministic = deterministic});
      for (const int64_t count : {1023, 1024, 1025, 150000}) {
        expectRight(rank, *communicator, DType::kFloat32, count, {});
      }
      EXPECT_EQ(communicator->stats().custom.calls, 2U);
      EXPECT_EQ(communicator->stats().nccl.calls, 2U);
      if (deterministic) {
        expectRankOrder(rank, *communicator, 5000);
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Threshold,
                         testing::ValuesIn(placements({DeviceType::kCuda}, {2, 3, 4, 8})), nameOf);

}  // namespace
}  // namespace car::test
