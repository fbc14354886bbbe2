// The life of our NCCL communicator, on a mock of NCCL.

#include "mock_nccl.h"
#include "rank.h"

namespace car::test {
namespace {

using NcclLinks = OnRanks;
using testing::IsSubstring;

Bootstrap bootstrapOf(Rank& rank, Seconds timeout = Seconds(60)) {
  return {rank.store, rank.index, rank.worldSize, {timeout, {}}};
}

void expectEnded(int destroys, int aborts) {
  EXPECT_EQ(MockNccl::instance().destroys, destroys);
  EXPECT_EQ(MockNccl::instance().aborts, aborts);
  EXPECT_EQ(MockNccl::instance().callsWithoutGpu, 0);
}

TEST_P(NcclLinks, AreDestroyedOnceWithTheirGpuCurrent) {
  run([](Rank& rank) {
    Bootstrap bootstrap = bootstrapOf(rank);
    {
      const NcclLink link(bootstrap, MockNccl::setup());
    }
    expectEnded(1, 0);
    EXPECT_EQ(MockNccl::instance().config.blocking, 0);
    EXPECT_EQ(MockNccl::instance().config.maxCtas, nccl::Config{}.maxCtas);
  });
}

TEST_P(NcclLinks, AreAbortedOnceWithTheirGpuCurrent) {
  run([](Rank& rank) {
    Bootstrap bootstrap = bootstrapOf(rank);
    {
      NcclLink link(bootstrap, MockNccl::setup(7));
      link.abort();
      link.abort();
    }
    expectEnded(0, 1);
    EXPECT_EQ(MockNccl::instance().config.maxCtas, 7);
  });
}

TEST_P(NcclLinks, AreGivenUpByAllIfOneRankFailsWhileTheOthersConnect) {
  run([](Rank& rank) {
    MockNccl::instance().started = nccl::kInProgress;
    MockNccl::instance().state = rank.index == 1 ? MockNccl::kSystemError : nccl::kInProgress;
    Bootstrap bootstrap = bootstrapOf(rank);
    const std::string error =
        thrownBy<Unavailable>([&] { const NcclLink link(bootstrap, MockNccl::setup()); });
    EXPECT_PRED_FORMAT2(IsSubstring, "a system error (the socket is closed)", error);
    expectEnded(0, 1);
  });
}

TEST_P(NcclLinks, AreUnavailableToAllIfOneRankLacksNccl) {
  run([](Rank& rank) {
    NcclLink::Setup setup = MockNccl::setup();
    if (rank.index == 1) {
      setup.findApi = []() -> nccl::Api { throw Error("libnccl.so.2 was not found"); };
    }
    Bootstrap bootstrap = bootstrapOf(rank);
    EXPECT_PRED_FORMAT2(IsSubstring, "was not found",
                        thrownBy<Unavailable>([&] { const NcclLink link(bootstrap, setup); }));
    expectEnded(0, 0);
  });
}

TEST_P(NcclLinks, EndACallThatNeverConnectsAtTheDeadline) {
  run([](Rank& rank) {
    rank.barrier();
    Bootstrap bootstrap = bootstrapOf(rank, Seconds(3));
    NcclLink link(bootstrap, MockNccl::setup());
    MockNccl::instance().state = nccl::kInProgress;
    const std::string error = thrownBy<Error>([&] {
      link.enqueue([](const nccl::Api& /*api*/, nccl::Comm /*comm*/) { return nccl::kInProgress; },
                   [](Seconds /*waited*/) {});
    });
    EXPECT_PRED_FORMAT2(IsSubstring, "timed out after 3 s waiting for NCCL", error);
    EXPECT_EQ(link.asyncError(), "");
    MockNccl::instance().state = MockNccl::kSystemError;
    EXPECT_PRED_FORMAT2(IsSubstring, "a system error", link.asyncError());
  });
}

TEST_P(NcclLinks, ConnectAllToAllInATrialOnlyIfAsked) {
  run([](Rank& rank) {
    Bootstrap bootstrap = bootstrapOf(rank);
    NcclLink link(bootstrap, MockNccl::setup());
    std::array<std::byte, 64> memory{};
    for (const bool withSends : {false, true}) {
      link.tryOut(bootstrap, {memory.data(), memory.size(), nullptr, withSends});
      EXPECT_EQ(MockNccl::instance().sums, withSends ? 2 : 1);
      EXPECT_EQ(MockNccl::instance().sends, withSends ? rank.worldSize : 0);
      EXPECT_EQ(link.hasMetOpposite, withSends);
    }
  });
}

NcclLink::Setup withWindow() {
  NcclLink::Setup setup = MockNccl::setup();
  setup.withWindow = true;
  return setup;
}

// The job that ends the communicator lets go of the window a moment after it is done.
void expectFreedAfterTheEnd() {
  for (Wait wait({Seconds(10), {}}); MockNccl::instance().allocations > 0; wait.pause()) {
    ASSERT_FALSE(wait.expired());
  }
  EXPECT_EQ(MockNccl::instance().earlyFrees, 0);
}

TEST_P(NcclLinks, KeepTheirWindowUntilTheyHaveEnded) {
  run([](Rank& rank) {
    Bootstrap bootstrap = bootstrapOf(rank);
    {
      NcclLink link(bootstrap, withWindow());
      EXPECT_NE(link.window(), nullptr);
      EXPECT_EQ(link.window(), MockNccl::instance().registered);
      if (rank.index == 1) {
        link.abort(Seconds(10));
      }
      EXPECT_EQ(MockNccl::instance().allocations, 1);
    }
    expectFreedAfterTheEnd();
  });
}

TEST_P(NcclLinks, RefuseAWindowWhoseKernelsWouldIgnoreAnAbort) {
  run([](Rank& rank) {
    MockNccl::instance().version = rank.index == 1 ? 22906 : 22907;
    Bootstrap bootstrap = bootstrapOf(rank);
    const std::string error =
        thrownBy<Unavailable>([&] { const NcclLink link(bootstrap, withWindow()); });
    EXPECT_PRED_FORMAT2(IsSubstring, "needs NCCL 2.29.7, and this is 2.29.6", error);
    EXPECT_EQ(NcclLink(bootstrap, MockNccl::setup()).window(), nullptr);
  });
}

TEST_P(NcclLinks, AreGivenUpByAllIfOneRankGetsNoWindow) {
  run([](Rank& rank) {
    MockNccl::instance().hasSymmetricMemory = rank.index != 1;
    Bootstrap bootstrap = bootstrapOf(rank);
    const std::string error =
        thrownBy<Unavailable>([&] { const NcclLink link(bootstrap, withWindow()); });
    EXPECT_PRED_FORMAT2(IsSubstring, "no symmetric memory", error);
    expectEnded(0, 1);
    expectFreedAfterTheEnd();
  });
}

INSTANTIATE_TEST_SUITE_P(, NcclLinks, testing::ValuesIn(placements({DeviceType::kCpu}, {3})),
                         nameOf);

}  // namespace
}  // namespace car::test
