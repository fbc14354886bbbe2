// What the kernels that combine experts share: the arithmetic on a thread's neighbouring elements.
#pragma once

#include <limits>

#include "compute/vector.cuh"
#include "device/bad_index.cuh"
#include "operators/experts/flat_experts.h"

namespace car {

/// A sum that starts at +0 is never -0, so zeros for a skipped row and its weight change no bit.
template <class A, class T, int kLanes>
__device__ __forceinline__ void addTerm(Packed<A, kLanes>& sums, float weight,
                                        const Packed<T, kLanes>& row) {
  const auto values = widened(row);
  sums = generate<kLanes>([&](int i) { return sums[i] + (weight * values[i]); });
}

/// Returns the sums of a token that has a row out of range. One of its threads `reports` that.
template <class A, int kLanes>
__device__ Packed<A, kLanes> spoiled(const Group& group, const FlatExperts& experts,
                                     int64_t position, bool reports) {
  if (reports) {
    reportBadIndex(group, experts.badIndexAt(position));
  }
  return generate<kLanes>([](int /*i*/) { return std::numeric_limits<A>::quiet_NaN(); });
}

/// `shared` is ignored if there is no shared expert.
template <class A, class T, int kLanes>
__device__ __forceinline__ Packed<T, kLanes> finished(const FlatExperts& experts,
                                                      const Packed<A, kLanes>& sums,
                                                      const Packed<T, kLanes>& shared) {
  const auto added = widened(shared);
  return narrowed<T>(generate<kLanes>([&](int i) {
    return experts.finished(sums[i], experts.shared != nullptr ? added[i] : -A{0});
  }));
}

}  // namespace car
