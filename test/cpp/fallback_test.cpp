#include <cstdlib>
#include <numeric>
#include <utility>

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

std::unique_ptr<Communicator> expectHostMemory(Rank& rank, const char* reason) {
  auto communicator = rank.connect();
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

TEST_P(BrokenPeerAccess, LostWritesSendAllRanksToHostMemory) {
  run([](Rank& rank) {
    if (rank.index == 1) {
      dropPeerWrites(rank.device.index);
    }
    const auto communicator = expectHostMemory(rank, "was lost");
    const int64_t none = 0;
    const std::string error = thrownBy<std::invalid_argument>([&] {
      communicator->explain({nullptr, DType::kFloat32, {&none, 1}},
                            {.algorithm = Algorithm::kNccl});
    });
    EXPECT_PRED_FORMAT2(IsSubstring, "set NCCL_P2P_DISABLE=1", error);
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

INSTANTIATE_TEST_SUITE_P(, BrokenPeerAccess,
                         testing::ValuesIn(placements({DeviceType::kCuda}, {2})), nameOf);

}  // namespace
}  // namespace car::test
