#include <cstdlib>
#include <numeric>
#include <utility>

#include "exchange/probe_kernels.h"
#include "link/cuda_api.h"
#include "rank.h"

namespace car::test {
namespace {

using BrokenPeerAccess = OnRanks;
using testing::IsSubstring;

// Maps fresh memory in the place of a peer's, so that writes to the peer are lost.
void dropPeerWrites(int gpu) {
  static const auto kMap = driver().memMap;
  static const int kGpu = gpu;
  static bool ownIsMapped = false;
  driver().memMap = [](CUdeviceptr address, size_t bytes, size_t offset,
                       CUmemGenericAllocationHandle handle, unsigned long long flags) {
    if (std::exchange(ownIsMapped, true)) {
      CUmemAllocationProp properties{};
      properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, kGpu};
      EXPECT_EQ(driver().memCreate(&handle, bytes, &properties, 0), CUDA_SUCCESS);
    }
    return kMap(address, bytes, offset, handle, flags);
  };
}

std::unique_ptr<Communicator> expectHostMemory(Rank& rank, const char* reason,
                                               const Options& options = {}) {
  auto communicator = rank.connect(options);
  for (const int64_t count : {10, 300000}) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), static_cast<float>(rank.index));
    const auto data = rank.upload(values);
    const TensorView tensor{data.get(), DType::kFloat32, {&count, 1}};
    const Plan plan = communicator->explain(tensor);
    EXPECT_EQ(plan.route, Route::kCustom);
    EXPECT_PRED_FORMAT2(IsSubstring, "host memory", plan.reason);
    EXPECT_PRED_FORMAT2(IsSubstring, reason, plan.reason);
    communicator->allreduce(tensor, tensor);
    communicator->check();
    for (int64_t i = 0; i < count; ++i) {
      values[i] = static_cast<float>((2 * i) + 1);
    }
    EXPECT_TRUE(rank.download<float>(data, count) == values);
  }
  return communicator;
}

void expectNoNcclAfterLostWrites(Rank& rank, Transport transport, const char* reason) {
  if (rank.index == 1) {
    dropPeerWrites(rank.device.index);
  }
  const auto communicator = expectHostMemory(rank, reason, {.transport = transport});
  const int64_t none = 0;
  const std::string error = thrownBy<std::invalid_argument>([&] {
    communicator->explain({nullptr, DType::kFloat32, {&none, 1}}, {.algorithm = Algorithm::kNccl});
  });
  EXPECT_PRED_FORMAT2(IsSubstring, "set NCCL_P2P_DISABLE=1", error);
}

TEST_P(BrokenPeerAccess, LostWritesSendAllRanksToHostMemory) {
  run([](Rank& rank) { expectNoNcclAfterLostWrites(rank, Transport::kAuto, "was lost"); });
}

TEST_P(BrokenPeerAccess, TheyAreAlsoFoundIfHostMemoryWasAskedFor) {
  run([](Rank& rank) { expectNoNcclAfterLostWrites(rank, Transport::kHost, "was asked for"); });
}

TEST_P(BrokenPeerAccess, AnAttributeThatTheDriverLacksIsNoError) {
  run([](Rank& rank) {
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): no driver knows this one.
    EXPECT_FALSE(optionalAttributeOf(rank.device.index, static_cast<cudaDeviceAttr>(255)));
    EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  });
}

TEST_P(BrokenPeerAccess, SoDoesNcclsVariable) {
  run([](Rank& rank) {
    if (rank.index == 1) {
      setenv("NCCL_P2P_DISABLE", "1", 1);
    }
    expectHostMemory(rank, "rank 1 has NCCL_P2P_DISABLE=1");
  });
}

TEST_P(BrokenPeerAccess, SoDoesAMappingThatFails) {
  run([](Rank& rank) {
    if (rank.index == 1) {
      driver().memImport = [](CUmemGenericAllocationHandle* /*handle*/, void* /*descriptor*/,
                              CUmemAllocationHandleType /*type*/) {
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
      };
    }
    EXPECT_PRED_FORMAT2(IsSubstring, "transport 'p2p' is not available",
                        thrownBy<Error>([&] { rank.connect({.transport = Transport::kP2p}); }));
    expectHostMemory(rank, "importing a peer's GPU memory failed");
  });
}

// One process plays two ranks, and spoils one vector far into an area.
TEST_P(BrokenPeerAccess, TheProbeFindsOneWrongPushOrPull) {
  run([](Rank& rank) {
    const std::array heaps{rank.allocate(HeapMap::bytes(2)), rank.allocate(HeapMap::bytes(2))};
    const auto heapOf = [&](int owner) { return static_cast<std::byte*>(heaps[owner].get()); };
    std::array<Group, 2> groups{};
    for (int index = 0; Group& group : groups) {
      group.rank = index++;
      group.worldSize = 2;
      group.setHeaps(heapOf);
    }
    const auto faultsOfRank0 = [&](std::byte* spoiled, int round = 0) {
      for (const Group& group : groups) {
        writeProbes(group, 0, nullptr);
      }
      if (const std::array<std::byte, kVectorBytes> zeros{}; spoiled != nullptr) {
        rank.copy(spoiled, zeros.data(), zeros.size());
      }
      const auto faults = rank.upload(std::vector<uint32_t>(2));
      verifyProbes(groups[0], round, static_cast<ProbeFaults*>(faults.get()), nullptr);
      return rank.download<uint32_t>(faults, 2);
    };
    using Masks = std::vector<uint32_t>;
    constexpr size_t kRun = kMaxThreads * kVectorBytes;
    EXPECT_EQ(faultsOfRank0(nullptr), (Masks{0, 0}));
    EXPECT_EQ(faultsOfRank0(heapOf(0) + HeapMap::kStaging + (15 * kMiB) + kRun), (Masks{2, 0}));
    EXPECT_EQ(faultsOfRank0(heapOf(1) + HeapMap::kResult + (7 * kMiB)), (Masks{0, 2}));
    EXPECT_EQ(faultsOfRank0(nullptr, 1), (Masks{3, 3}));
  });
}

INSTANTIATE_TEST_SUITE_P(, BrokenPeerAccess,
                         testing::ValuesIn(placements({DeviceType::kCuda}, {2})), nameOf);

}  // namespace
}  // namespace car::test
