#include <array>
#include <numeric>

#include "rank.h"

namespace car::test {
namespace {

using Tables = OnRanks;
using Floats = std::vector<float>;
using Indices = std::vector<int64_t>;

// Three ranks have two rows each of a table whose row i is (2i, 2i + 1).
Shard shardOf(const Rank& rank, Floats& rows) {
  rows.resize(4);
  std::iota(rows.begin(), rows.end(), static_cast<float>(4 * rank.index));
  return {.data = rows.data(),
          .rows = 2,
          .columns = 2,
          .rowStride = 2,
          .rowOffset = 2 * rank.index,
          .tableRows = 6};
}

TEST_P(Tables, LookupsGiveRowsAndMeans) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    Floats rows;
    const Shard shard = shardOf(rank, rows);
    Indices indices{5, 0, 3};
    Indices offsets{0, 0, 2};
    Floats output(6);
    const std::array<int64_t, 1> three{3};
    const std::array<int64_t, 2> threeRows{3, 2};
    const TensorView wanted{indices.data(), DType::kInt64, three};
    const TensorView result{output.data(), DType::kFloat32, threeRows};

    communicator->embedding(shard, wanted, result);
    EXPECT_EQ(output, (Floats{10, 11, 0, 1, 6, 7}));
    EXPECT_PRED_FORMAT2(
        testing::IsSubstring, "with shape [3, 2]", thrownBy<std::invalid_argument>([&] {
          communicator->embedding(shard, wanted, {output.data(), DType::kFloat32, three});
        }));
    indices[2] = 6;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "indices has 6", thrownBy<std::out_of_range>([&] {
                          communicator->embedding(shard, wanted, result);
                        }));
    indices[2] = 3;
    communicator->embeddingBags({&shard, 1}, wanted, {offsets.data(), DType::kInt64, three}, result,
                                {.mode = BagMode::kMean});
    EXPECT_EQ(output, (Floats{0, 0, 5, 6, 6, 7}));
  });
}

TEST_P(Tables, ASparseSumIsSortedAndCoalesced) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    Indices indices{9, rank.index, 9};
    Floats values{1, static_cast<float>(10 * rank.index), 2};
    const std::array<int64_t, 1> three{3};
    Indices found;
    Floats sums;
    communicator->sparseAllreduce({indices.data(), DType::kInt64, three},
                                  {values.data(), DType::kFloat32, three}, 10, [&](int64_t rows) {
                                    found.resize(rows);
                                    sums.resize(rows);
                                    return SparseOutput{found.data(), sums.data()};
                                  });
    EXPECT_EQ(found, (Indices{0, 1, 2, 9}));
    EXPECT_EQ(sums, (Floats{0, 10, 20, 9}));
  });
}

INSTANTIATE_TEST_SUITE_P(, Tables, testing::ValuesIn(placements({DeviceType::kCpu}, {3})), nameOf);

}  // namespace
}  // namespace car::test
