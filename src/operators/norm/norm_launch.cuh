// Launches a Source with an epilogue of the norm. The grid depends only on what all ranks share.
#pragma once

#include "algorithms/fused_allreduce.cuh"
#include "algorithms/short_two_shot.cuh"
#include "operators/norm/norm_epilogue.cuh"

namespace car {

inline uint32_t vectorsInRow(const FlatNorm& norm) {
  return static_cast<uint32_t>(norm.width * elementBytes(norm.dtype) / kVectorBytes);
}

inline std::optional<ClusterGrid> clustersFor(const Group& group, const FlatNorm& norm,
                                              Method method) {
  return rowOf(method).form == Form::kPushed
             ? ClusterGrid::over(group, norm.rows, vectorsInRow(norm))
             : std::nullopt;
}

/// Returns the most rows that one rank reduces.
inline int64_t rowsOfRank(const Group& group, const FlatNorm& norm, Method method) {
  return divideUp<int64_t>(norm.rows,
                           rowOf(method).algorithm == Algorithm::kOneShot ? 1 : group.worldSize);
}

template <template <class> class SourceOf, template <class> class NormOf, class SourceArgs,
          class Args>
bool pushInClusters(const FusedCall& sum, const FlatNorm& norm, const SourceArgs& source,
                    const Args& args) {
  FusedTask task = sum.task;
  task.headerBlocks = args.grid.blocks;
  task.rollCallThreads = args.grid.rollCallThreads(sum.group);
  task.longest = divideUp<int64_t>(norm.rows, sum.group.worldSize) * args.grid.vectors;
  const Launch grid = args.grid.launch(sum.group, norm.rows, sum.stream);
  return visit(norm.dtype, [&]<class T>(T /*type*/) {
    if constexpr (Accepts<NormOf, T>) {
      withCapacity(sum.group.worldSize, [&]<int kCapacity>() {
        if (sum.method == Method::kPushOneShot) {
          launch<pushOneShotKernel<SourceOf<T>, NormOf<T>, kCapacity, 1>, kCapacity>(
              grid, sum.group, args, task, source);
        } else if constexpr (kCapacity > 2) {
          launch<shortTwoShotKernel<SourceOf<T>, NormOf<T>, kCapacity>, kCapacity>(
              grid, sum.group, args, task, source);
        }
      });
    }
    return Accepts<NormOf, T>;
  });
}

/// A push of a few rows takes `ShortOf`, and any other call `LongOf`. `argsFor(grid)` returns the
/// epilogue's arguments. Returns false, with nothing queued, if there is no such kernel.
template <template <class> class SourceOf, template <class> class ShortOf,
          template <class> class LongOf, class SourceArgs, class ArgsFor>
[[nodiscard]] bool launchNorm(const FusedCall& sum, const FlatNorm& norm, const SourceArgs& source,
                              const ArgsFor& argsFor) {
  const Group& group = sum.group;
  const KernelRow& row = rowOf(sum.method);
  const uint32_t vectors = vectorsInRow(norm);
  if (const auto grid = clustersFor(group, norm, sum.method)) {
    return pushInClusters<SourceOf, ShortOf>(sum, norm, source, argsFor(*grid));
  }
  const auto rows = static_cast<uint32_t>(rowsOfRank(group, norm, sum.method));
  const RowGrid grid = RowGrid::over(group, rows, vectors);
  FusedLaunch call{sum, grid.launch(group, row.form == Form::kPulled ? 0 : 1, sum.stream),
                   rows > grid.teams * grid.depth};
  cutIntoSlices(call.task, group, rows * vectors);
  return launchFused<SourceOf, LongOf>(call, source, argsFor(grid));
}

template <template <class> class SourceOf, class SourceArgs>
[[nodiscard]] bool launchPlainNorm(const FusedCall& sum, const FlatNorm& norm,
                                   const SourceArgs& source, const NormOutputs& poisoned) {
  const auto argsFor = [&]<class Grid>(const Grid& grid) {
    if constexpr (std::same_as<Grid, ClusterGrid>) {
      return ShortPlainArgs{grid, norm};
    } else {
      return NormArgs<Grid>{grid, norm, poisoned};
    }
  };
  return launchNorm<SourceOf, ShortPlainNorm, PlainNorm>(sum, norm, source, argsFor);
}

inline void requireQueued(bool isQueued) {
  if (!isQueued) {
    throw Error("the planner chose a kernel that does not exist for this norm");
  }
}

}  // namespace car
