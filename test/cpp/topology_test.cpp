// What set-up concludes about the links between GPUs, from a fake machine and the environment.

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "communicator/engine.h"
#include "link/memory.h"
#include "link/nvml.h"
#include "rank.h"

namespace car::test {
namespace {

using testing::IsSubstring;

// GPUs on the same bridge are joined by NVLink. Bridge 0 means that a GPU has no NVLink.
struct FakeGpu {
  int bridge;
};

// These are the GPUs that NVML can see, by the text of their UUIDs.
std::map<std::string, FakeGpu>& machine() {
  static std::map<std::string, FakeGpu> gpus;
  return gpus;
}

std::string uuidOf(int gpu) {
  return std::string("\x00\x11\x22\x33\x44\x55\x66\x77\x88\x99\xaa\xbb\xcc\xdd\xee", 15) +
         static_cast<char>(gpu);
}

int bridgeOf(nvml::Device device) {
  return reinterpret_cast<FakeGpu*>(device)->bridge;
}

// Asks whether GPU 0 lacks NVLink to any of `peers`, on a machine whose GPUs have these bridges.
bool lacksNvlink(const std::vector<int>& bridges, const std::vector<int>& peers) {
  constexpr nvml::Result kNotSupported = 3;
  constexpr nvml::Result kNotFound = 6;
  machine().clear();
  for (size_t gpu = 0; gpu < bridges.size(); ++gpu) {
    machine()["GPU-00112233-4455-6677-8899-aabbccddee0" + std::to_string(gpu)] = {bridges[gpu]};
  }
  const nvml::Api api{
      [](const char* uuid, nvml::Device* device) {
        const auto found = machine().find(uuid);
        if (found == machine().end()) {
          return kNotFound;
        }
        *device = reinterpret_cast<nvml::Device>(&found->second);
        return nvml::kSuccess;
      },
      [](nvml::Device one, nvml::Device other, int /*capability*/, int* status) {
        *status = bridgeOf(one) != 0 && bridgeOf(one) == bridgeOf(other) ? nvml::kCapable : 5;
        return nvml::kSuccess;
      },
      [](nvml::Device device, unsigned link, int* state) {
        *state = link == 4 ? nvml::kActive : 0;
        return bridgeOf(device) != 0 ? nvml::kSuccess : kNotSupported;
      }};
  std::vector<std::string> uuids(peers.size());
  std::ranges::transform(peers, uuids.begin(), uuidOf);
  return nvml::lacksNvlinkToAny(api, uuidOf(0), uuids);
}

TEST(HiddenGpus, AreJoinedAsNvmlSays) {
  EXPECT_FALSE(lacksNvlink({1, 1, 1, 1}, {1, 2, 3}));
  EXPECT_TRUE(lacksNvlink({0, 0}, {1}));
  EXPECT_FALSE(lacksNvlink({1, 1, 2, 2}, {1}));
  EXPECT_TRUE(lacksNvlink({1, 1, 2, 2}, {1, 2}));
}

TEST(HiddenGpus, ThatNvmlCannotSeeEitherAreJudgedByOurOwnLinks) {
  EXPECT_FALSE(lacksNvlink({1}, {1}));
  EXPECT_TRUE(lacksNvlink({0}, {1}));
  EXPECT_FALSE(lacksNvlink({}, {1}));
}

using Transports = OnRanks;

// Agreeing touches no GPU.
Agreement agreementOf(Rank& rank, Transport transport = Transport::kAuto,
                      DeviceType device = DeviceType::kCuda) {
  Bootstrap bootstrap(rank.store, rank.index, rank.worldSize, {Seconds(60), {}});
  return agree(bootstrap, {.device = {device, 0}, .transport = transport});
}

TEST_P(Transports, FollowTheVariableOnlyInPlaceOfAutoOnGpus) {
  run([](Rank& rank) {
    setenv("MYLIB_TRANSPORT", "host", 1);
    EXPECT_EQ(agreementOf(rank).transport, Transport::kHost);
    EXPECT_EQ(agreementOf(rank, Transport::kNccl).transport, Transport::kNccl);
    setenv("MYLIB_TRANSPORT", "", 1);
    EXPECT_EQ(agreementOf(rank).transport, Transport::kAuto);
    setenv("MYLIB_TRANSPORT", "pigeon", 1);
    EXPECT_EQ(agreementOf(rank, Transport::kAuto, DeviceType::kCpu).transport, Transport::kAuto);
    EXPECT_PRED_FORMAT2(IsSubstring, "MYLIB_TRANSPORT must be",
                        thrownBy<std::invalid_argument>([&] { agreementOf(rank); }));
  });
}

TEST_P(Transports, MustAgreeAfterTheVariableIsApplied) {
  run([](Rank& rank) {
    setenv("MYLIB_TRANSPORT", rank.index == 0 ? "nccl" : "", 1);
    EXPECT_EQ(agreementOf(rank, rank.index == 0 ? Transport::kAuto : Transport::kNccl).transport,
              Transport::kNccl);
    EXPECT_PRED_FORMAT2(IsSubstring, "disagree on transport: rank 0 has nccl, rank 1 has auto",
                        thrownBy<std::invalid_argument>([&] { agreementOf(rank); }));
  });
}

TEST_P(Transports, AvoidPeerAccessThatAnyRankHasDisabledForNccl) {
  run([](Rank& rank) {
    unsetenv("MYLIB_TRANSPORT");
    setenv("NCCL_P2P_DISABLE", "0", 1);
    setenv("NCCL_P2P_LEVEL", "NVL", 1);
    EXPECT_EQ(agreementOf(rank).whyNoPeerAccess, "");
    setenv("NCCL_P2P_LEVEL", rank.index == 2 ? "LOC" : "SYS", 1);
    EXPECT_EQ(agreementOf(rank).whyNoPeerAccess, "rank 2 has NCCL_P2P_LEVEL=LOC");
    setenv("NCCL_P2P_DISABLE", rank.index == 1 ? "1" : "0", 1);
    EXPECT_EQ(agreementOf(rank).whyNoPeerAccess, "rank 1 has NCCL_P2P_DISABLE=1");
    EXPECT_EQ(agreementOf(rank, Transport::kP2p).whyNoPeerAccess, "");
  });
}

INSTANTIATE_TEST_SUITE_P(, Transports, testing::ValuesIn(placements({DeviceType::kCpu}, {3})),
                         nameOf);

TEST(HostMemory, PrefersItsNumaNodeInEveryMapping) {
  HostMemory memory;
  const ShareableMemory::Allocation own = memory.allocate(1 << 20);
  const Mapping peers = memory.map(own.descriptor, own.bytes);
  const auto policy = [&] {
    int mode = -1;
    syscall(SYS_get_mempolicy, &mode, nullptr, 0, peers.get() + own.bytes - 1, MPOL_F_ADDR);
    return mode;
  };
  if (policy() < 0) {
    GTEST_SKIP() << "this kernel or container has no NUMA policies";
  }
  preferNumaNode(own, -1);
  EXPECT_EQ(policy(), MPOL_DEFAULT);
  preferNumaNode(own, 0);
  EXPECT_EQ(policy(), MPOL_PREFERRED);
}

}  // namespace
}  // namespace car::test
