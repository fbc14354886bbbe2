// Launches a Source and an Epilogue with any fused method of the kernel table. There is an instance
// for each dtype, with room for 2, 4 or 8 ranks in registers. The exact world size is an argument.
#pragma once

#include "algorithms/pull_one_shot.cuh"
#include "algorithms/pull_two_shot.cuh"
#include "algorithms/push_one_shot.cuh"
#include "algorithms/push_two_shot.cuh"

namespace car {

/// A kernel that works on frames serves only the plain allreduce here.
template <void (*kQueue)(const FusedCall&)>
struct FrameLauncher {
  static void layOut(FusedLaunch& /*call*/) {}

  template <Source S, Epilogue E, int kCapacity>
  static bool queue(const FusedLaunch& call, const auto&... /*args*/) {
    if constexpr (IsTensor<S> && std::same_as<E, AnyReduction<typename E::Element>>) {
      kQueue(call);
    }
    return IsTensor<S> && std::same_as<E, AnyReduction<typename E::Element>>;
  }
};

template <>
struct Launcher<Method::kStreamedTwoShot> : FrameLauncher<streamedTwoShot> {};

template <>
struct Launcher<Method::kPushInTurns> : FrameLauncher<pushInTurns> {};

/// Finds the call's row of the table, from `kRow` on. A fused row without a Launcher is an error.
template <Source S, Epilogue E, size_t kRow = 0>
bool launchRow(FusedLaunch& call, const typename S::Args& source,
               const typename E::Args& epilogue) {
  if constexpr (kRow < kKernelTable.size()) {
    if constexpr (PhasedSource<S> ? kKernelTable[kRow].method == Method::kPushOneShot
                                  : kKernelTable[kRow].form != Form::kStaged) {
      using Row = Launcher<kKernelTable[kRow].method>;
      if (call.method == kKernelTable[kRow].method) {
        call.input = IsTensor<S> ? call.input : call.staging;
        if (E::kIsElementwise) {
          Row::layOut(call);
        }
        return withCapacity(call.group.worldSize, [&]<int kCapacity>() {
          return Row::template queue<S, E, kCapacity>(call, source, epilogue);
        });
      }
    }
    return launchRow<S, E, kRow + 1>(call, source, epilogue);
  } else {
    return false;
  }
}

template <template <class> class End, class T>
concept Accepts = requires { typename End<T>; };

/// Queues the kernel with `SourceOf<T>` and `EpilogueOf<T>` for the call's dtype T. Returns false,
/// with nothing queued, if either rejects T or the method cannot serve them. All ranks get the same
/// answer. The caller chooses the grid for an epilogue that is not elementwise.
template <template <class> class SourceOf, template <class> class EpilogueOf,
          class SourceArgs = NoArgs, class EpilogueArgs = NoArgs>
[[nodiscard]] bool launchFused(FusedLaunch call, const SourceArgs& source = {},
                               const EpilogueArgs& epilogue = {}) {
  return visit(call.task.reduction.dtype, [&]<class T>(T /*type*/) {
    if constexpr (Accepts<SourceOf, T> && Accepts<EpilogueOf, T>) {
      return launchRow<SourceOf<T>, EpilogueOf<T>>(call, source, epilogue);
    } else {
      return false;
    }
  });
}

}  // namespace car
