#include "plan/planner.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "device/workspace.h"
#include "format/dtype.h"
#include "operators/linear/tiles.h"
#include "operators/redistribute/schedule.h"
#include "plan/costs.h"
#include "plan/fusion.h"
#include "plan/hosts.h"

namespace car {
namespace {

Topology gpus(int worldSize) {
  return {.worldSize = worldSize, .device = DeviceType::kCuda};
}

AllreduceSpec floats(size_t bytes) {
  return {.count = static_cast<int64_t>(bytes / sizeof(float))};
}

Method methodOf(const Topology& topology, const AllreduceSpec& spec) {
  return schedule(topology, spec).method;
}

TEST(Planner, MovesArePushedThenStreamedThenLeftToNccl) {
  const auto methodFor = [](MoveSpec spec, size_t partBytes, int64_t missing = 0) {
    spec.longest = static_cast<int64_t>(partBytes / elementBytes(spec.dtype));
    spec.whole = (8 * spec.longest) - missing;
    return schedule(gpus(8), spec).method;
  };
  const MoveSpec gather{Operator::kAllGather, DType::kByte};
  const MoveSpec sum{Operator::kReduceScatter, DType::kFloat32};
  for (const MoveSpec& spec : {gather, sum}) {
    EXPECT_EQ(methodFor(spec, 64 * kKiB), MoveMethod::kPushed);
    EXPECT_EQ(methodFor(spec, kMiB), MoveMethod::kStreamed);
    EXPECT_EQ(methodFor(spec, kMiB + 4), MoveMethod::kWhole);
  }
  EXPECT_EQ(methodFor(sum, 2 * kMiB, 1), MoveMethod::kStaged);
  EXPECT_EQ(methodFor({sum.kind, sum.dtype, ReduceOp::kMax}, 2 * kMiB), MoveMethod::kStreamed);
  EXPECT_EQ(methodFor({sum.kind, DType::kInt32}, kKiB), MoveMethod::kStreamed);
  EXPECT_EQ(methodFor({Operator::kUnevenAllToAll, DType::kByte}, 0), MoveMethod::kStreamed);
}

TEST(Planner, HostsNeedAsManyRanksEach) {
  using Ids = std::vector<std::string>;
  const Hosts hosts = Hosts::of(Ids{"b", "a", "a", "c", "b", "c"}, 2).value_or(Hosts{});
  EXPECT_EQ(hosts.neighbours, (std::vector{1, 2}));
  EXPECT_EQ(hosts.counterparts, (std::vector{4, 2, 5}));
  EXPECT_EQ(std::pair(hosts.host, hosts.place), std::pair(1, 1));
  for (const Ids& ids : {Ids{"a", "a"}, Ids{"a", "b"}, Ids{"a", "a", "b", "b", "b"}}) {
    EXPECT_FALSE(Hosts::of(ids, 0).has_value());
  }
}

TEST(Planner, TakesEachKernelInTurn) {
  EXPECT_EQ(methodOf(gpus(2), floats(8 * kMiB)), Method::kPushOneShot);
  EXPECT_EQ(methodOf(gpus(4), floats(kMiB + 4)), Method::kPullTwoShot);
  EXPECT_EQ(methodOf(gpus(8), floats(64 * kKiB)), Method::kPushOneShot);
  EXPECT_EQ(methodOf(gpus(8), floats(512 * kKiB)), Method::kPushTwoShot);
  EXPECT_EQ(methodOf(gpus(8), floats((512 * kKiB) + 4)), Method::kPullTwoShot);
  EXPECT_EQ(methodOf(gpus(8), floats((8 * kMiB) + 4)), Method::kNcclAllreduce);
}

// Returns the first size, in steps of 1 KiB, that takes another kernel than 1 KiB does.
double crossoverOf(Topology topology, DType dtype) {
  topology.maxBytes = 1024 * kMiB;
  const auto methodFor = [&](size_t bytes) {
    return methodOf(topology, {.count = static_cast<int64_t>(bytes / 4), .dtype = dtype});
  };
  size_t bytes = kKiB;
  while (methodFor(bytes) == methodFor(kKiB)) {
    bytes += kKiB;
  }
  return static_cast<double>(bytes);
}

TEST(Costs, CrossoversAreWithinTwiceThoseOfOthers) {
  const auto octavesFrom = [](size_t theirs, int worldSize, DType dtype) {
    return std::abs(std::log2(crossoverOf(gpus(worldSize), dtype) / static_cast<double>(theirs)));
  };
  // These are the crossovers of SGLang, which pushes.
  EXPECT_LE(octavesFrom(16 * kMiB, 2, DType::kFloat32), 1);
  EXPECT_LE(octavesFrom(384 * kKiB, 4, DType::kFloat32), 1);
  EXPECT_LE(octavesFrom(128 * kKiB, 8, DType::kFloat32), 1);
  // These are the crossovers of vLLM, which pulls, as this library does for integers.
  EXPECT_LE(octavesFrom(512 * kKiB, 4, DType::kInt32), 1);
  EXPECT_LE(octavesFrom(256 * kKiB, 8, DType::kInt32), 1);
}

Topology overPcie(int worldSize) {
  Topology topology = gpus(worldSize);
  topology.peersOverPcie = true;
  return topology;
}

TEST(Costs, ASlowerLinkGoesTwoShotSooner) {
  EXPECT_EQ(methodOf(gpus(8), floats(16 * kKiB)), Method::kPushOneShot);
  EXPECT_EQ(methodOf(overPcie(8), floats(16 * kKiB)), Method::kPushTwoShot);
}

// The times are those of PyTorch's multimem allreduce on 8 H200s, from FlashInfer's commit b190523.
// Its path is a barrier, a read, a write, and a barrier with a fence on either side.
TEST(Costs, FitThePublishedTimesOnNvlink) {
  size_t bytes = 8 * kKiB;
  for (const double published : {8.7, 9.6, 11.3, 18.2, 46.1, 166.0, 630.0}) {
    bytes *= 4;
    const Path path{5, 2, pulledTwice({Link::kNvlink, 8, static_cast<double>(bytes)}).linkBytes};
    EXPECT_NEAR(microsecondsOf(path, Link::kNvlink, 8) / published, 1, 0.06) << bytes;
  }
}

TEST(Planner, FollowsATuningWhereItsKernelCanTakeTheCall) {
  Topology topology = gpus(8);
  topology.tuning = {.ranges = {{kKiB, Kernel::kPullTwoShot}, {kMiB, Kernel::kPushOneShot}},
                     .maxBytes = 32 * kMiB};
  EXPECT_EQ(methodOf(topology, floats(kKiB)), Method::kPullTwoShot);
  EXPECT_EQ(methodOf(topology, floats(128 * kKiB)), Method::kPushOneShot);
  EXPECT_EQ(methodOf(topology, floats(129 * kKiB)), Method::kPushTwoShot);
  EXPECT_EQ(methodOf(topology, {.count = kKiB, .dtype = DType::kInt32}), Method::kPullOneShot);
  EXPECT_EQ(methodOf(topology, {.count = 1, .algorithm = Algorithm::kOneShot}),
            Method::kPushOneShot);
  EXPECT_EQ(methodOf(topology, floats(32 * kMiB)), Method::kPullTwoShot);
  topology.maxBytes = kMiB;
  EXPECT_EQ(methodOf(topology, floats(32 * kMiB)), Method::kNcclAllreduce);
}

TEST(Planner, NeverPushesIntegers) {
  EXPECT_EQ(methodOf(gpus(2), {.count = 8, .dtype = DType::kInt32}), Method::kPullOneShot);
  AllreduceSpec spec = floats(256 * kKiB);
  spec.dtype = DType::kInt32;
  EXPECT_EQ(methodOf(gpus(4), spec), Method::kPullOneShot);
  EXPECT_EQ(methodOf(gpus(8), spec), Method::kPullTwoShot);
}

TEST(Planner, NcclOnlyCarriesWhatItWouldGetWrong) {
  Topology topology = overPcie(8);
  topology.maxBytes = kMiB;
  AllreduceSpec spec = floats(16 * kMiB);
  spec.op = ReduceOp::kMax;
  EXPECT_EQ(methodOf(topology, spec), Method::kStagedTwoShot);
  topology.deterministic = true;
  EXPECT_EQ(methodOf(topology, floats(16 * kMiB)), Method::kStagedTwoShot);
  EXPECT_EQ(schedule(topology, floats(16 * kMiB)).route, Route::kNccl);
}

TEST(Planner, AMoveThatReducesNothingIsRoutedByItsSizeAlone) {
  Topology topology = gpus(8);
  topology.deterministic = true;
  for (const Operator kind : {Operator::kBroadcast, Operator::kAllGather}) {
    const MoveSpec spec{kind, DType::kFloat32, ReduceOp::kSum, Codec::kInt8, 1 << 28, 1 << 25};
    EXPECT_EQ(schedule(topology, spec).route, Route::kNccl);
  }
}

TEST(Planner, OverPcieASumThatNcclCouldOnlyCarryTakesTurnsAtAnySize) {
  AllreduceSpec coded = floats(256 * kMiB);
  coded.codec = Codec::kInt8;
  Topology topology = overPcie(4);
  EXPECT_EQ(methodOf(topology, coded), Method::kPushInTurns);
  topology.deterministic = true;
  EXPECT_EQ(methodOf(topology, floats(256 * kMiB)), Method::kPushInTurns);
}

TEST(Planner, OverNvlinkNcclCarriesNothingUnlessTheUserSaysSo) {
  AllreduceSpec coded = floats(256 * kMiB);
  coded.codec = Codec::kInt8;
  AllreduceSpec largest = floats(256 * kMiB);
  largest.op = ReduceOp::kMax;
  for (const auto& [spec, deterministic] :
       {std::pair(coded, false), std::pair(largest, false), std::pair(floats(256 * kMiB), true)}) {
    Topology topology = gpus(8);
    topology.deterministic = deterministic;
    topology.tuning.maxBytes = kMiB;
    EXPECT_EQ(schedule(topology, spec).route, Route::kCustom);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "NCCL could only carry",
                        explain(topology, spec).reason);
    topology.maxBytes = kMiB;
    EXPECT_EQ(schedule(topology, spec).route, Route::kNccl);
  }
}

TEST(Planner, HandsOverByWorldSizeLinkAndGeneration) {
  const auto expectLimit = [](Topology topology, int generation, size_t mebibytes) {
    topology.generation = generation;
    SCOPED_TRACE(testing::Message() << topology.worldSize << " of generation " << generation);
    EXPECT_EQ(schedule(topology, floats(mebibytes * kMiB)).route, Route::kCustom);
    EXPECT_EQ(schedule(topology, floats((mebibytes * kMiB) + 4)).route, Route::kNccl);
  };
  for (int worldSize = 2; const size_t limit : {64, 32, 32, 12, 12, 12, 16}) {
    expectLimit(gpus(worldSize), 8, 8);
    expectLimit(gpus(worldSize), 9, limit);
    expectLimit(gpus(worldSize), 10, worldSize == 2 ? 128 : limit);
    expectLimit(overPcie(worldSize++), 12, 8);
  }
}

TEST(Planner, MoreThanTwoGpusTakeTurnsOverPcieAndNeverOverNvlink) {
  for (int worldSize = 2; worldSize <= kMaxPeers; ++worldSize) {
    for (size_t bytes = kKiB; bytes <= 8 * kMiB; bytes *= 2) {
      for (const Codec codec : {Codec::kNone, Codec::kInt8}) {
        AllreduceSpec spec = floats(bytes);
        spec.codec = codec;
        SCOPED_TRACE(testing::Message() << worldSize << " ranks, " << bytes << " bytes");
        EXPECT_NE(methodOf(gpus(worldSize), spec), Method::kPushInTurns);
        const Schedule chosen = schedule(overPcie(worldSize), spec);
        if (worldSize == 2 || bytes <= 8 * kKiB) {
          EXPECT_NE(chosen.method, Method::kPushInTurns);
        } else if (payloadOf(spec) >= 64 * kKiB) {
          EXPECT_EQ(chosen.method, Method::kPushInTurns);
          EXPECT_EQ(chosen.blocks, 8);
        }
      }
    }
  }
}

TEST(Planner, ATuningSaysWhetherToTakeTurnsAndWithHowManyBlocks) {
  AllreduceSpec coded = floats(4 * kMiB);
  coded.codec = Codec::kInt8;
  Topology topology = overPcie(4);
  topology.tuning.ranges = {{8 * kMiB, Kernel::kPullTwoShot, 16}};
  EXPECT_EQ(schedule(topology, floats(4 * kMiB)).blocks, 16);
  EXPECT_EQ(methodOf(topology, coded), Method::kStreamedTwoShot);
  EXPECT_EQ(schedule(topology, coded).blocks, kMaxBlocks);
  topology = gpus(4);
  topology.tuning.ranges = {{8 * kMiB, Kernel::kPushInTurns, 2}};
  EXPECT_EQ(methodOf(topology, coded), Method::kPushInTurns);
  EXPECT_EQ(schedule(topology, coded).blocks, 2);
}

TEST(Planner, TakesTheLosslessHintOnSlowLinksAndKeepsTheRoute) {
  AllreduceSpec spec{.count = 4 * kMiB, .dtype = DType::kBFloat16, .isLossless = true};
  Topology overHost = gpus(2);
  overHost.heapsOnHost = true;
  EXPECT_EQ(explain(overHost, spec).wireBytes, 8 * kMiB * 49 / 64);
  EXPECT_EQ(explain(overPcie(2), spec).wireBytes, 8 * kMiB * 49 / 64);
  EXPECT_EQ(explain(overPcie(4), spec).wireBytes, 12 * kMiB * 49 / 64);
  EXPECT_EQ(explain(gpus(4), spec).wireBytes, 12 * kMiB);
  ++spec.count;
  EXPECT_EQ(methodOf(overPcie(4), spec), Method::kNcclAllreduce);
  spec.dtype = DType::kFloat16;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "ignored", explain(overHost, spec).reason);
}

TEST(Planner, OnlyNcclsOwnFloatingSumsUseItsWindow) {
  Topology topology = gpus(8);
  topology.hasNcclWindow = true;
  const auto usesWindow = [&](const AllreduceSpec& spec) {
    return explain(topology, spec).reason.find("window") != std::string::npos;
  };
  EXPECT_TRUE(usesWindow(floats(64 * kMiB)));
  EXPECT_FALSE(usesWindow(floats(kMiB)));
  EXPECT_FALSE(usesWindow({.count = 16 * kMiB, .dtype = DType::kInt32}));
  topology.deterministic = true;
  EXPECT_FALSE(usesWindow({.count = 16 * kMiB, .algorithm = Algorithm::kNccl}));
}

TEST(Planner, UsesWhatTheGroupHasAndSaysWhy) {
  Topology noPeers = gpus(4);
  noPeers.whyNoPeerMemory = "two hosts";
  EXPECT_EQ(explain(noPeers, floats(4)).route, Route::kNccl);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "two hosts", explain(noPeers, floats(4)).reason);

  Topology noNccl = gpus(4);
  noNccl.whyNoNccl = "not found";
  EXPECT_EQ(methodOf(noNccl, floats(64 * kMiB)), Method::kPullTwoShot);
  EXPECT_THROW(schedule(noNccl, {.count = 1, .algorithm = Algorithm::kNccl}),
               std::invalid_argument);
}

TEST(Planner, CountsTheBytesThatOneRankSends) {
  EXPECT_EQ(explain(gpus(4), floats(kKiB)).wireBytes, 3 * kKiB);
  EXPECT_EQ(explain(gpus(4), floats(4 * kMiB)).wireBytes, 6 * kMiB);
}

TEST(Planner, ACodecIsFusedWhereItCanBeAndIsNeverLeftToNccl) {
  AllreduceSpec spec = floats(kMiB);
  spec.codec = Codec::kInt4;
  EXPECT_EQ(methodOf(gpus(4), spec), Method::kStreamedTwoShot);
  EXPECT_EQ(explain(gpus(4), spec).wireBytes, 6 * kMiB / 4 * 9 / 64);
  spec.dtype = DType::kFloat64;
  EXPECT_EQ(methodOf(gpus(4), spec), Method::kStagedTwoShot);
  spec.algorithm = Algorithm::kOneShot;
  EXPECT_EQ(methodOf(gpus(4), spec), Method::kStagedOneShot);
  spec.algorithm = Algorithm::kNccl;
  spec.count = kMiB;
  EXPECT_EQ(methodOf(gpus(4), spec), Method::kStagedTwoShot);
  EXPECT_EQ(schedule(gpus(4), spec).route, Route::kNccl);
}

TEST(Planner, StreamsAllButSmallMessagesOverHostMemory) {
  Topology topology = gpus(4);
  topology.whyNoPeerMemory = "a write was lost";
  topology.heapsOnHost = true;
  EXPECT_EQ(methodOf(topology, floats(kKiB)), Method::kPushOneShot);
  EXPECT_EQ(methodOf(topology, floats(64 * kMiB)), Method::kStreamedTwoShot);
  topology.maxBytes = kMiB;
  EXPECT_EQ(methodOf(topology, floats(64 * kMiB)), Method::kNcclAllreduce);
}

TEST(Planner, CutsOnlyLargeProductsOnOurOwnKernelsIntoTiles) {
  const auto tilesOf = [](const Topology& topology, int64_t rows) {
    constexpr int64_t kWidth = 1000;
    return TilePlan::of(topology, {.count = rows * kWidth}, rows, kWidth);
  };
  Topology topology = gpus(2);
  EXPECT_FALSE(tilesOf(topology, 2097).several);
  const TilePlan plan = tilesOf(topology, 2098);
  EXPECT_TRUE(plan.several);
  EXPECT_EQ(plan.rows, 2048);
  EXPECT_EQ(plan.scheduleOf(topology, floats(kMiB)).method, Method::kPullOneShot);
  topology.tuning.maxBytes = kMiB;
  EXPECT_EQ(tilesOf(topology, 2097).route, Route::kCustom);
  topology.maxBytes = kMiB;
  EXPECT_FALSE(tilesOf(topology, 2098).several);
  EXPECT_EQ(tilesOf(topology, 2098).route, Route::kNccl);
}

TEST(Planner, TheTableHasAMethodForEveryCall) {
  for (const bool onHost : {false, true}) {
    Topology topology = gpus(4);
    topology.heapsOnHost = onHost;
    for (const DType dtype : {DType::kBFloat16, DType::kFloat64, DType::kInt32}) {
      for (const Codec codec : {Codec::kNone, isFloating(dtype) ? Codec::kInt8 : Codec::kNone}) {
        for (const Algorithm asked : {Algorithm::kAuto, Algorithm::kOneShot, Algorithm::kTwoShot}) {
          const AllreduceSpec spec{
              .count = kMiB, .dtype = dtype, .algorithm = asked, .codec = codec};
          const KernelRow& row = rowOf(chooseKernel(topology, spec).method);
          EXPECT_TRUE(row.canRun(topology, spec));
          EXPECT_TRUE(asked == Algorithm::kAuto || asked == row.algorithm);
        }
      }
    }
  }
}

TEST(Planner, ANormOfManyRowsIsASecondKernelUnlessThereAreManyRanks) {
  for (const int worldSize : {2, 3, 4, 5, 8}) {
    Topology topology = gpus(worldSize);
    const FusibleNorm many{Method::kPullTwoShot, 16 * kMiB, RowCover::kLong, false, true};
    EXPECT_EQ(fusingPays(topology, many), worldSize > 4);
    EXPECT_TRUE(
        fusingPays(topology, {Method::kPushTwoShot, kKiB, RowCover::kClusters, true, true}));
    EXPECT_TRUE(fusingPays(topology, {Method::kPullTwoShot, kKiB, RowCover::kLong, true, false}));
    topology.maxBlocks = 8;
    EXPECT_TRUE(fusingPays(topology, many));
  }
}

TEST(Planner, APushedNormIsFusedByItsGridAndItsWork) {
  const auto pays = [](int worldSize, RowCover cover, size_t bytes, bool quantizes) {
    const Method method = worldSize == 2 ? Method::kPushOneShot : Method::kPushTwoShot;
    return fusingPays(gpus(worldSize), {method, bytes, cover, quantizes, true});
  };
  EXPECT_TRUE(pays(2, RowCover::kOnePass, 512 * kKiB, true));
  EXPECT_FALSE(pays(2, RowCover::kLong, 512 * kKiB, false));
  EXPECT_TRUE(pays(4, RowCover::kLong, 512 * kKiB, true));
  EXPECT_TRUE(pays(8, RowCover::kLong, 512 * kKiB, false));
  EXPECT_FALSE(pays(8, RowCover::kLong, 256 * kKiB, false));
  EXPECT_FALSE(pays(8, RowCover::kLong, 512 * kKiB, true));
}

TEST(Workspace, EachPushFitsItsSlotAndOneChunk) {
  for (int worldSize = 2; worldSize <= kMaxPeers; ++worldSize) {
    const int capacity = static_cast<int>(std::bit_ceil<unsigned>(worldSize));
    EXPECT_EQ(slotSetBytes(worldSize), slotSetBytes(capacity));
    EXPECT_GE(HeapMap::sliceSlotBytes(capacity) * worldSize, twoShotPushLimit(worldSize));
    EXPECT_LE(pushLimit(worldSize), kChunkBytes);
  }
}

}  // namespace
}  // namespace car
