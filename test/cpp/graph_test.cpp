#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "rank.h"

namespace car::test {
namespace {

using Graphs = OnRanks;

TEST_P(Graphs, ReplaysFollowTheInputUntilClose) {
  run([](Rank& rank) {
    // The first count is pushed, the second is pulled, and the third goes over NCCL.
    constexpr std::array<int64_t, 3> kCounts{1000, 140000, 150000};
    constexpr int64_t kTotal = kCounts[0] + kCounts[1] + kCounts[2];
    auto communicator = rank.connect({.maxBytes = kCounts[1] * sizeof(float)});
    const auto input = rank.allocate(kTotal * sizeof(float));
    const auto output = rank.allocate(kTotal * sizeof(float));

    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    int64_t begin = 0;
    for (const int64_t& count : kCounts) {
      const auto part = [&](const std::shared_ptr<void>& whole) {
        return TensorView{static_cast<float*>(whole.get()) + begin, DType::kFloat32, {&count, 1}};
      };
      communicator->allreduce(part(input), part(output), {}, stream);
      begin += count;
    }
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&replay, graph), cudaSuccess);
    ASSERT_EQ(cudaGraphDestroy(graph), cudaSuccess);
    EXPECT_EQ(communicator->stats().nccl.calls, 1U);

    for (int round = 0; round < 5; ++round) {
      std::vector<float> mine(kTotal);
      std::vector<float> expected(kTotal);
      for (int64_t i = 0; i < kTotal; ++i) {
        const auto unit = static_cast<float>((i + round) % 1009);
        mine[i] = unit * static_cast<float>(rank.index + 1);
        expected[i] = unit * static_cast<float>(rank.worldSize * (rank.worldSize + 1)) / 2;
      }
      rank.copy(input.get(), mine.data(), kTotal * sizeof(float));
      ASSERT_EQ(cudaGraphLaunch(replay, stream), cudaSuccess);
      communicator->check(true, stream);
      EXPECT_TRUE(rank.download<float>(output, kTotal) == expected) << "round " << round;
    }

    rank.barrier();
    communicator.reset();
    ASSERT_EQ(cudaGraphLaunch(replay, stream), cudaSuccess);
    EXPECT_TRUE(std::ranges::all_of(rank.download<float>(output, kTotal),
                                    [](float value) { return std::isnan(value); }));
    EXPECT_EQ(cudaGraphExecDestroy(replay), cudaSuccess);
  });
}

INSTANTIATE_TEST_SUITE_P(, Graphs, testing::ValuesIn(placements({DeviceType::kCuda}, {2, 3, 4, 8})),
                         nameOf);

}  // namespace
}  // namespace car::test
