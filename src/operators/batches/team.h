// The threads that work on one tile of a local step: a block on a GPU, and one thread on the CPU.
#pragma once

#include "format/bad_index.h"
#include "format/numeric.h"

namespace car {

/// The sum of the values of the threads before this one, and that of all threads.
struct PrefixSum {
  int64_t before;
  int64_t total;
};

/// gpu_steps.cuh has a block with the same members.
struct LoneThread {
  static constexpr int64_t kSize = 1;

  static int64_t thread() { return 0; }

  /// All threads of a team call this together.
  static PrefixSum scan(int64_t value) { return {0, value}; }

  /// On a GPU, steps still run after their exchange has failed.
  static bool hasFailed() { return false; }

  /// On the CPU this ends the call, so only the last tile of the last step may report.
  static void report(const BadIndex& badIndex) { throwBadIndex(badIndex); }
};

/// The whole team calls this. It returns the sum of `valueAt(i)` from `begin` up to `end`.
template <class Team, class ValueAt>
CAR_INLINE int64_t sumOver(const Team& team, int64_t begin, int64_t end, const ValueAt& valueAt) {
  int64_t sum = 0;
  for (int64_t i = begin + team.thread(); i < end; i += Team::kSize) {
    sum += valueAt(i);
  }
  return team.scan(sum).total;
}

/// Calls `use(i, load(i))` from `begin` up to `end`, with several of a thread's loads in flight.
template <class Team, class Load, class Use>
CAR_INLINE void forEachLoaded(const Team& team, int64_t begin, int64_t end, const Load& load,
                              const Use& use) {
  constexpr int kBatch = 4;
  for (int64_t first = begin + team.thread(); first < end; first += kBatch * Team::kSize) {
    decltype(load(first)) values[kBatch];
    CAR_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      values[k] = load(std::min(first + (k * Team::kSize), end - 1));
    }
    CAR_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      if (const int64_t i = first + (k * Team::kSize); i < end) {
        use(i, values[k]);
      }
    }
  }
}

}  // namespace car
