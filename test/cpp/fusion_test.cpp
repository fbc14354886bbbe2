// The fusion of docs/architecture.md, with each kernel and in its staged form.

#include <bit>
#include <random>

#include "add_allreduce.h"
#include "communicator/dispatcher.h"
#include "rank.h"

namespace car::test {
namespace {

using Fusion = OnRanks;
using Halves = std::vector<uint16_t>;

float valueOf(uint16_t bfloat16) {
  return std::bit_cast<float>(uint32_t{bfloat16} << 16);
}

uint16_t nearestBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

Halves randomTerm(int64_t count, int seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Halves term(count);
  std::ranges::generate(term, [&] { return nearestBFloat16(normal(generator)); });
  return term;
}

// Each rank's two terms are rounded to one input, as they would be without the fusion.
Halves expectedSums(int64_t count, int worldSize) {
  std::vector<float> sums(count);
  for (int rank = 0; rank < worldSize; ++rank) {
    const Halves first = randomTerm(count, 2 * rank);
    const Halves second = randomTerm(count, (2 * rank) + 1);
    for (int64_t i = 0; i < count; ++i) {
      sums[i] += valueOf(nearestBFloat16(valueOf(first[i]) + valueOf(second[i])));
    }
  }
  Halves rounded(count);
  std::ranges::transform(sums, rounded.begin(), nearestBFloat16);
  return rounded;
}

void expectRightSums(Rank& rank, Dispatcher& dispatcher, int64_t count) {
  const auto first = rank.upload(randomTerm(count, 2 * rank.index));
  const auto second = rank.upload(randomTerm(count, (2 * rank.index) + 1));
  const auto output = rank.upload(Halves(count));
  const auto view = [&](auto& data) {
    return TensorView{data.get(), DType::kBFloat16, {&count, 1}};
  };
  const size_t kernels = rank.runInGraph([&](Stream stream) {
    dispatcher.run("addAllreduce", stream,
                   [&] { return checkedAddAllreduce(view(first), view(second), view(output)); });
  });
  EXPECT_EQ(kernels == 1, rank.onGpu() && count % 8 == 0) << count;
  dispatcher.check(true, nullptr);
  EXPECT_EQ(rank.download<uint16_t>(output, count), expectedSums(count, rank.worldSize)) << count;
}

TEST_P(Fusion, EqualsAnAdditionAndThenAnAllreduce) {
  run([](Rank& rank) {
    for (const Kernel kernel :
         {Kernel::kPushOneShot, Kernel::kPushTwoShot, Kernel::kPullOneShot, Kernel::kPullTwoShot}) {
      SCOPED_TRACE(name(kernel));
      Dispatcher dispatcher(rank.store, rank.index, rank.worldSize,
                            {.device = rank.device,
                             .timeout = std::chrono::seconds(60),
                             .loadNccl = false,
                             .tunings = {{.ranges = {{kChunkBytes, kernel}}}}});
      // The odd size takes the staged form.
      for (const int64_t count : {0, 8, 1001, 40'000, 400'000}) {
        expectRightSums(rank, dispatcher, count);
      }
      dispatcher.close(nullptr);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(
    , Fusion, testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda}, {2, 3})), nameOf);

}  // namespace
}  // namespace car::test
