// The C++ forms of the exchanges for ranks' own batches. Under the sanitizers, these also show that
// bad lengths and indices touch nothing out of bounds.

#include <array>

#include "rank.h"

namespace car::test {
namespace {

using Batches = OnRanks;
using Integers = std::vector<int64_t>;
using Floats = std::vector<float>;
using Memory = std::shared_ptr<void>;
using testing::IsSubstring;

// One table of 4 rows is cut after its first, and rank 0 has two samples to rank 1's one.
constexpr std::array<int64_t, 2> kBatches{2, 1};
constexpr std::array<int64_t, 2> kOwners{1, 0};
constexpr std::array<int64_t, 2> kZeros{0, 0};
constexpr ShardPlacement kPlacement{kBatches, kOwners, kZeros};
constexpr int64_t kOffsets = 4;
constexpr int64_t kCapacity = 4;

TensorView listOf(const Memory& data, const int64_t& count) {
  return {data.get(), DType::kInt64, {&count, 1}};
}

struct Received {
  Memory offsets;
  Memory indices;
};

Received send(Rank& rank, Communicator& communicator, const Integers& lengths,
              const Integers& indices) {
  static constexpr std::array<int64_t, 1> kRows{4};
  static constexpr std::array<int64_t, 2> kFirstRows{0, 1};
  static constexpr std::array<int64_t, 2> kCounts{1, 3};
  const std::array sizes{std::ssize(lengths), std::ssize(indices)};
  const std::array given{rank.upload(lengths), rank.upload(indices)};
  Received received{rank.upload(Integers(kOffsets)), rank.upload(Integers(kCapacity))};
  communicator.jaggedAllToAll(
      {listOf(given[0], sizes[0]), listOf(given[1], sizes[1])}, kPlacement,
      {kRows, kFirstRows, kCounts},
      {listOf(received.offsets, kOffsets), listOf(received.indices, kCapacity)});
  communicator.check();
  return received;
}

TEST_P(Batches, BagsAreSplitByRowAndSummedAgain) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    const bool isFirst = rank.index == 0;
    const Received received = isFirst ? send(rank, *communicator, {3, 1}, {3, 0, 1, 2})
                                      : send(rank, *communicator, {2}, {0, 3});
    EXPECT_EQ(rank.download<int64_t>(received.offsets, kOffsets),
              isFirst ? (Integers{0, 2, 3, 4}) : (Integers{0, 1, 1, 2}));
    EXPECT_EQ(rank.download<int64_t>(received.indices, kCapacity),
              isFirst ? (Integers{2, 0, 1, 2}) : Integers(kCapacity));

    const Memory rows = rank.upload(isFirst ? Floats{10, 100, 1000} : Floats{1});
    const Shard shard{.data = rows.get(), .rows = isFirst ? 3 : 1, .columns = 1, .rowStride = 1};
    const std::array<int64_t, 2> shape{kBatches.at(rank.index), 1};
    const std::array<int64_t, 2> dims{1, 1};
    const Memory sums = rank.upload(Floats(shape[0]));
    communicator->pooledLookup({&shard, 1}, listOf(received.indices, kCapacity),
                               listOf(received.offsets, kOffsets), kPlacement, {dims},
                               {sums.get(), DType::kFloat32, shape});
    EXPECT_EQ(rank.download<float>(sums, shape[0]), isFirst ? (Floats{1011, 100}) : Floats{1001});
  });
}

TEST_P(Batches, AFaultIsReportedOnAllRanks) {
  run([](Rank& rank) {
    const auto communicator = rank.connect();
    const auto errorWith = [&](const Integers& lengths, const Integers& indices) {
      return thrownBy<std::out_of_range>([&] {
        rank.index == 0 ? send(rank, *communicator, lengths, indices)
                        : send(rank, *communicator, {1}, {3});
      });
    };
    EXPECT_PRED_FORMAT2(IsSubstring, "rank 0 would get 10", errorWith({1, 8}, Integers(9, 2)));
    EXPECT_PRED_FORMAT2(IsSubstring, "cannot be negative", errorWith({INT64_MIN, 1}, {0}));
    EXPECT_PRED_FORMAT2(IsSubstring, "more than its 1", errorWith({INT64_MAX, INT64_MAX}, {0}));
    EXPECT_PRED_FORMAT2(IsSubstring, "has 4 rows", errorWith({1, 1}, {INT64_MIN, INT64_MAX}));
    EXPECT_EQ(errorWith({0, 3}, {1, 2, 3}), "");
  });
}

INSTANTIATE_TEST_SUITE_P(, Batches,
                         testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda}, {2})),
                         nameOf);

}  // namespace
}  // namespace car::test
