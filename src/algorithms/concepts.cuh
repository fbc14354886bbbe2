// The two ends of a fused kernel, which a fusion supplies. A Source makes this rank's input, and an
// Epilogue turns the ranks' inputs into results. docs/architecture.md builds a fusion from them.
#pragma once

#include <concepts>

#include "algorithms/fused_call.h"
#include "compute/launch.cuh"
#include "device/step.cuh"

namespace car {

/// Some of a thread's vectors. Each has its index in the message, or an index beyond the end.
template <int kCount>
struct Batch {
  uint32_t index[kCount];
  Vector value[kCount];
};

/// The `Args` of a Source or an Epilogue are a kernel argument. Most need none.
struct NoArgs {};

// The linter checks a launch's concepts as host code, to which it shows no device function.
#ifdef __clang_analyzer__
inline constexpr bool kIsLinter = true;
#else
inline constexpr bool kIsLinter = false;
#endif

/// The constructors of a Source and an Epilogue run before `pdlWait`, and touch no global memory.
template <class S>
concept PlainSource = requires(const S& source, const Group& group, const FusedTask& task,
                               const typename S::Args& args) {
  S(group, task, args);
  // Returns the input's vector at an index, or anything if unwanted. A thread calls it alone.
  { source.loadIf(true, 0U) } -> std::same_as<Vector>;
};

/// This Source computes its vector in phases, so that its loads overlap those of the step. It is
/// only for kernels in which a thread has one vector, and the whole warp calls each phase.
template <class S>
concept PhasedSource =
    S::kIsPhased && (kIsLinter || requires(S& source, const Group& group, const FusedTask& task,
                                           const typename S::Args& args) {
      S(group, task, args);
      // Gets the arguments of `loadIf` before `pdlWait`, so whatever it reads may be stale.
      source.guess(true, 0U);
      // Starts the loads, and waits for none.
      source.start();
      { source.finish() } -> std::same_as<Vector>;
    });

template <class S>
concept Source = kIsLinter || PlainSource<S> || PhasedSource<S>;

/// A Reducer turns the ranks' vectors into one. In two-shot, only a slice's owner does this.
template <class R>
concept Reducer =
    kIsLinter || requires(const R& reducer, const Vector (&values)[2], Vector prefetched) {
      typename R::Element;
      // Starts the load of anything else that `reduce` needs for an index, even one beyond the end.
      { reducer.prefetch(0U) } -> std::same_as<Vector>;
      // Gets each rank's value, the number of ranks, what was prefetched, and the index.
      { reducer.reduce(values, 2, prefetched, 0U) } -> std::same_as<Vector>;
    };

template <class E>
concept Epilogue =
    kIsLinter || (Reducer<E> && requires(E& epilogue, Step& step, const FusedTask& task,
                                         const typename E::Args& args, const Batch<2>& results) {
      E(step.group(), task, args);
      // An elementwise epilogue does nothing in `complete`, and leaves the grid to the algorithm.
      { E::kIsElementwise } -> std::same_as<const bool&>;
      // A lean epilogue gets the shortest path, on which a push leaves the headers to one block.
      { E::kIsLean } -> std::same_as<const bool&>;
      // Says which vectors of the message, or of each slice, this thread takes. A lean
      // epilogue must give none to a block's last `task.rollCallThreads` threads.
      { epilogue.range() } -> std::same_as<ThreadRange>;
      // Starts the loads that all results need, such as those of a weight.
      epilogue.loadConstants();
      // Every rank calls this with every result, and also with indices beyond the end.
      epilogue.storeResult(0U, Vector{});
      // Returns a result that this thread has stored, if `complete` needs it.
      { epilogue.reload(0U) } -> std::same_as<Vector>;
      // Follows `storeResult` for a batch. Threads with the same lead call it together.
      epilogue.complete(step, results);
      // Ends the step, and says what a failure poisons.
      epilogue.finish(step);
    });

/// A streamed kernel has the same two ends, but a whole warp calls them, for a frame at a time,
/// since a codec's block spans several vectors. `Wire` is one of the classes in wires.cuh.
template <class S, class Wire>
concept FrameSource = requires(S& source, uint32_t frame) {
  // Hints at the frame that the warp will load next.
  source.prefetch(frame);
  { source.load(frame) } -> std::same_as<typename Wire::Fragment>;
};

template <class E, class Wire>
concept FrameEpilogue = requires(E& epilogue, const typename Wire::Fragment& result, Wire& sum) {
  Reduction{epilogue.reduction()};
  // If it scatters, a frame's owner calls `storeSum`. Otherwise every rank calls `storeResult`.
  { epilogue.scatters() } -> std::same_as<bool>;
  epilogue.storeSum(sum, 0U);
  epilogue.storeResult(result, 0U);
};

/// Stores the first `kNew` results of a batch, and completes all of them.
template <int kNew, Epilogue E, int kCount>
__device__ __forceinline__ void deliver(Step& step, E& epilogue, const Batch<kCount>& results) {
#pragma unroll
  for (int n = 0; n < kNew; ++n) {
    epilogue.storeResult(results.index[n], results.value[n]);
  }
  epilogue.complete(step, results);
}

/// A FusedCall whose grid has been chosen.
struct FusedLaunch : FusedCall {
  Launch grid{};
  /// Whether some thread of a one-shot push has more than one vector.
  bool isLong = false;
};

/// Each fused row of kKernelTable specializes this, with `layOut`, which chooses an elementwise
/// epilogue's grid, and `queue`, which returns false if the method has no such instance.
template <Method kMethod>
struct Launcher;

}  // namespace car
