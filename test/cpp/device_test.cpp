// The device library in a grid and in groups of threads that the allreduce kernels do not have.

#include <cmath>

#include "communicator/dispatcher.h"
#include "coop_allreduce.h"
#include "operators/allreduce/allreduce.h"
#include "rank.h"

namespace car::test {
namespace {

using CoopSteps = OnRanks;
using Values = std::vector<float>;

Options optionsFor(const Rank& rank, Transport transport = Transport::kAuto) {
  return {.device = rank.device,
          .timeout = std::chrono::seconds(30),
          .transport = transport,
          .loadNccl = false};
}

Values multiplesOf(int factor, int64_t count) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(factor * (i % 1009));
  }
  return values;
}

TEST_P(CoopSteps, AlternateWithOrdinarySteps) {
  run([](Rank& rank) {
    const int ranks = rank.worldSize;
    for (const Transport transport : {Transport::kAuto, Transport::kHost}) {
      Dispatcher dispatcher(rank.store, rank.index, ranks, optionsFor(rank, transport));
      for (int round = 1; round <= 6; ++round) {
        CoopAllreduce call{nullptr, nullptr, round % 2 == 0};
        const int64_t count = call.count();
        const auto input = rank.upload(multiplesOf(round * (rank.index + 1), count));
        const auto output = rank.upload(Values(count));
        call = {input.get(), output.get(), call.inTile};
        const TensorView sums{output.get(), DType::kFloat32, {&count, 1}};
        const auto queue = [&](Stream stream) {
          dispatcher.run("coop", stream, [&] { return call; });
        };
        rank.runInGraph(queue, round);
        queue(nullptr);
        dispatcher.run("allreduce", nullptr, [&] { return checkedAllreduce(sums, sums, {}); });
        dispatcher.check(true, nullptr);
        EXPECT_EQ(rank.download<float>(output, count),
                  multiplesOf(round * ranks * ranks * (ranks + 1) / 2, count));
      }
      dispatcher.close(nullptr);
    }
  });
}

TEST_P(CoopSteps, PoisonTheWholeOutputIfRanksDisagree) {
  run([](Rank& rank) {
    Dispatcher dispatcher(rank.store, rank.index, rank.worldSize, optionsFor(rank));
    CoopAllreduce call{nullptr, nullptr, rank.index == 1};
    const auto values = rank.upload(Values(call.count()));
    const auto output = rank.upload(Values(call.count()));
    call = {values.get(), output.get(), call.inTile};
    dispatcher.run("coop", nullptr, [&] { return call; });
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "ranks disagree",
                        thrownBy<Error>([&] { dispatcher.check(true, nullptr); }));
    const Values found = rank.download<float>(output, call.count());
    EXPECT_TRUE(std::ranges::all_of(found, [](float value) { return std::isnan(value); }));
    dispatcher.close(nullptr);
  });
}

INSTANTIATE_TEST_SUITE_P(, CoopSteps, testing::ValuesIn(placements({DeviceType::kCuda}, {3, 4})),
                         nameOf);

}  // namespace
}  // namespace car::test
