// One rank is stalled at each point of the protocol in turn. Each protection has a control, which
// takes it out and must then go wrong.

#include <cmath>
#include <thread>

#include "device/hooks.h"
#include "device/records.h"
#include "format/text.h"
#include "workload.h"

namespace car::test {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::IsSubstring;

constexpr int kSlowRank = 1;

class Races : public OnRanks {
 protected:
  void SetUp() override {
    if (!kHasHooks) {
      GTEST_SKIP() << "this build has no hooks; ./run races has them";
    }
    OnRanks::SetUp();
  }
};

Options optionsFor(Transport transport = Transport::kAuto) {
  return {.timeout = seconds(60), .transport = transport, .loadNccl = false};
}

// With these options, every call that the kernel can serve takes it.
Options optionsWith(Kernel kernel, size_t upTo = SIZE_MAX) {
  Options options = optionsFor();
  options.tunings = {{.ranges = {{upTo, kernel}}}};
  return options;
}

void setHooks(const Rank& rank, Point point, uint32_t stallMs, Guard dropped = Guard::kNone) {
  hooks = {rank.index == kSlowRank ? point : Point::kNone, dropped, stallMs, 0};
}

void expectRight(Rank& rank, const Options& options, std::span<const Work> all, int repeats) {
  Workload workload(rank, options);
  for (const Work work : all) {
    for (int repeat = 0; repeat < repeats; ++repeat) {
      ASSERT_EQ(workload.run(work), "") << name(work) << " over " << name(options.transport);
    }
  }
}

void expectAllWorkRight(Rank& rank, int repeats) {
  std::vector all(kAllWork.begin(), kAllWork.end());
  if (rank.onGpu()) {
    expectRight(rank, optionsFor(Transport::kHost), all, repeats);
    // The pull among them reads the area that the turns write.
    const std::array mixed{Work::kTwoShot, Work::kOneShot, Work::kStreamed, Work::kLossless};
    expectRight(rank, optionsWith(Kernel::kPushInTurns), mixed, repeats);
    const std::array norms{Work::kShortNorm, Work::kPush, Work::kNorm, Work::kExperts};
    expectRight(rank, optionsWith(Kernel::kPushTwoShot, size_t{1} << 17), norms, repeats);
  } else {
    all.push_back(Work::kRing);
  }
  expectRight(rank, optionsFor(), all, repeats);
}

TEST_P(Races, AStallAtAnyPointChangesNoResult) {
  run([](Rank& rank) {
    for (const Point point : {Point::kClearing, Point::kHeader, Point::kSend, Point::kFlag,
                              Point::kRead, Point::kEmptying, Point::kGather, Point::kEnd}) {
      SCOPED_TRACE(concat("point ", static_cast<int>(point)));
      setHooks(rank, point, point == Point::kClearing ? 50 : 4);
      expectAllWorkRight(rank, 3);
    }
  });
}

TEST_P(Races, CountersMayWrap) {
  run([](Rank& rank) {
    for (const int bits : {16, 31, 32}) {
      hooks.steps = (uint64_t{1} << bits) - 20;
      expectAllWorkRight(rank, 4);
    }
  });
}

// Rank 0 is late with its headers, so its peers first find what `resume` has left in their places.
TEST_P(Races, CountersMayWrapJustAfterResuming) {
  run([](Rank& rank) {
    for (const int bits : {16, 32}) {
      for (uint64_t early = 1; early <= 6; ++early) {
        hooks = {.stallAt = rank.index == 0 ? Point::kHeader : Point::kNone,
                 .dropped = Guard::kNone,
                 .stallMs = 5,
                 .steps = (uint64_t{1} << bits) - CallHistory::kLength - early};
        Workload workload(rank, {.timeout = std::chrono::seconds(60)});
        const auto expectRightSums = [&](int calls) {
          for (int call = 0; call < calls; ++call) {
            EXPECT_EQ(workload.run(Work::kPush), "") << early << " steps before 2^" << bits;
          }
        };
        // These replace the zeros of set-up, as the steps before a real wrap do.
        expectRightSums(CallHistory::kLength);
        workload.communicator().suspend();
        workload.communicator().resume();
        expectRightSums(4);
      }
    }
  });
}

struct Race {
  Work work;
  Point point;
  Guard guard;
  bool inTurns = false;
};

std::vector<Race> racesOn(const Rank& rank) {
  if (!rank.onGpu()) {
    return {{Work::kOneShot, Point::kSend, Guard::kHeaderWait},
            {Work::kOneShot, Point::kRead, Guard::kSecondSlots},
            {Work::kRing, Point::kRead, Guard::kRingWait}};
  }
  return {{Work::kPush, Point::kRead, Guard::kSecondSlots},
          {Work::kPush, Point::kSend, Guard::kEmptying},
          {Work::kPushTwoShot, Point::kSend, Guard::kEmptying},
          {Work::kPushLookup, Point::kRead, Guard::kSecondSlots},
          {Work::kPushLookup, Point::kNone, Guard::kEmptying},
          {Work::kOneShot, Point::kSend, Guard::kOpeningFlag},
          {Work::kOneShot, Point::kRead, Guard::kClosingFlag},
          {Work::kInPlaceOneShot, Point::kRead, Guard::kClosingFlag},
          {Work::kTwoShot, Point::kSend, Guard::kOpeningFlag},
          {Work::kTwoShot, Point::kRead, Guard::kClosingFlag},
          {Work::kStaged, Point::kSend, Guard::kOpeningFlag},
          {Work::kStaged, Point::kRead, Guard::kClosingFlag},
          {Work::kStreamed, Point::kSend, Guard::kRoundFlag},
          {Work::kTwoShot, Point::kSend, Guard::kRoundFlag, true},
          {Work::kLossless, Point::kRead, Guard::kRoundFlag, true},
          {Work::kPushMoves, Point::kSend, Guard::kEmptying},
          {Work::kStreamedMoves, Point::kSend, Guard::kRoundFlag},
          {Work::kStreamedMoves, Point::kRead, Guard::kClosingFlag},
          {Work::kPooled, Point::kSend, Guard::kRoundFlag},
          {Work::kPooled, Point::kRead, Guard::kClosingFlag},
          {Work::kBags, Point::kRead, Guard::kRoundFlag},
          {Work::kFlaggedLookup, Point::kRead, Guard::kHeaderWait},
          {Work::kSkinnyGemm, Point::kRead, Guard::kSecondSlots},
          {Work::kTiles, Point::kRead, Guard::kTileWait},
          {Work::kSparse, Point::kEnd, Guard::kHeaderWait}};
}

// Returns all that went wrong on any rank.
std::string troubleIn(Rank& rank, const Race& race, Guard dropped) {
  std::string trouble;
  {
    // The CPU engine reads the hooks at once, and a GPU at set-up.
    setHooks(rank, race.point, 40, rank.onGpu() ? dropped : Guard::kNone);
    Options options = race.inTurns ? optionsWith(Kernel::kPushInTurns) : optionsFor();
    if (dropped != Guard::kNone) {
      options.timeout = seconds(3);
    }
    rank.barrier();
    Workload workload(rank, options);
    rank.barrier();
    hooks.dropped = dropped;
    for (int repeat = 0; repeat < 4 && trouble.empty(); ++repeat) {
      // A lookup's sender must be late for its peers to read old rows.
      if (race.point == Point::kNone && rank.index == 0) {
        std::this_thread::sleep_for(milliseconds(40));
      }
      trouble = workload.run(race.work);
    }
  }
  return rank.joinAll(trouble);
}

TEST_P(Races, EachProtectionIsNeeded) {
  run([](Rank& rank) {
    for (const Race& race : racesOn(rank)) {
      SCOPED_TRACE(concat(name(race.work), " with guard ", static_cast<int>(race.guard)));
      EXPECT_EQ(troubleIn(rank, race, Guard::kNone), "");
      // The trouble is mostly a wrong result, but a signal that is overwritten too soon times out.
      EXPECT_NE(troubleIn(rank, race, race.guard), "");
    }
  });
}

// The others queue a long chain of tiny calls, while the slow rank has yet to start its first.
std::string outcomeOfALateStart(Rank& rank, Guard dropped) {
  setHooks(rank, Point::kNone, 0, dropped);
  Options options = optionsFor();
  options.timeout = seconds(dropped == Guard::kNone ? 60 : 3);
  rank.barrier();
  const auto communicator = rank.connect(options);
  // Each call sums the result of the call before, until the chain moves on to the next tensor.
  constexpr int64_t kCount = 2048;
  constexpr int kTensors = 40;
  constexpr int kCallsOnEach = 10;
  const auto data = rank.upload(std::vector(kTensors * kCount, 1.0F));
  return rank.joinAll(thrownBy<Error>([&] {
    rank.runInGraph([&](Stream stream) {
      for (int call = 0; call < kTensors * kCallsOnEach; ++call) {
        const TensorView tensor{static_cast<float*>(data.get()) + (call / kCallsOnEach * kCount),
                                DType::kFloat32,
                                {&kCount, 1}};
        communicator->allreduce(tensor, tensor, {}, stream);
      }
      std::this_thread::sleep_for(milliseconds(rank.index == kSlowRank ? 500 : 0));
    });
    communicator->check();
    const auto sum = static_cast<float>(std::pow(rank.worldSize, kCallsOnEach));
    EXPECT_TRUE(rank.download<float>(data, kTensors * kCount) ==
                std::vector(kTensors * kCount, sum));
  }));
}

TEST_P(Races, WithoutTheRollCallEarlyKernelsKeepAPeerOut) {
  if (GetParam().device == DeviceType::kCpu || std::getenv("CUDA_MPS_PIPE_DIRECTORY") == nullptr) {
    GTEST_SKIP() << "it needs GPUs under MPS";
  }
  run([](Rank& rank) {
    EXPECT_EQ(outcomeOfALateStart(rank, Guard::kNone), "");
    // A rank with a share of the multiprocessors cannot take a peer's.
    if (rank.sharesAHopperGpu() && std::getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") == nullptr) {
      EXPECT_PRED_FORMAT2(IsSubstring, "timed out", outcomeOfALateStart(rank, Guard::kRollCall));
    }
  });
}

// Rank 0 gives up, and overwrites its input, before the slow rank has read it.
std::string outcomeOfTakingBack(Rank& rank, Work work, Guard dropped) {
  setHooks(rank, rank.onGpu() ? Point::kRead : Point::kNone, 1000, dropped);
  Workload workload(rank, optionsFor());
  setHooks(rank, Point::kRead, 1000, dropped);
  rank.barrier();
  const std::jthread canceller([&] {
    if (rank.index == 0) {
      std::this_thread::sleep_for(milliseconds(400));
      workload.communicator().cancel();
    }
  });
  const std::string outcome = workload.run(work);
  if (rank.index == 0) {
    workload.spoilReachableInput();
  }
  return rank.joinAll(rank.index == kSlowRank ? outcome : "");
}

TEST_P(Races, AnInputThatWasTakenBackIsNotSummed) {
  run([](Rank& rank) {
    for (const Work work : {Work::kInPlaceTwoShot, Work::kInPlaceOneShot}) {
      // The CPU's one-shot reads only copies.
      if (work == Work::kInPlaceOneShot && !rank.onGpu()) {
        continue;
      }
      SCOPED_TRACE(name(work));
      EXPECT_PRED_FORMAT2(IsSubstring, "cancelled", outcomeOfTakingBack(rank, work, Guard::kNone));
      EXPECT_PRED_FORMAT2(IsSubstring, "a wrong result",
                          outcomeOfTakingBack(rank, work, Guard::kAbortCheck));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Races,
                         testing::ValuesIn(placements({DeviceType::kCpu, DeviceType::kCuda}, {3})),
                         nameOf);

}  // namespace
}  // namespace car::test
