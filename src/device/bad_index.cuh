// A kernel's report of a bad index, which fails no step.
#pragma once

#include "device/access.cuh"
#include "device/workspace.h"

namespace car {

/// Reports a bad index to the host, unless the host has yet to read the previous report.
__device__ __noinline__ inline void reportBadIndex(const Group& group, BadIndex badIndex) {
  // The host's page may be gone once the communicator has failed.
  if (loadRelaxed(&group.state->failed) != 0) {
    return;
  }
  Status& status = *group.status;
  const uint64_t read = loadAcquire(&status.badIndicesRead);
  if (atomicCAS(reinterpret_cast<unsigned long long*>(&group.state->badIndices), read, read + 1) !=
      read) {
    return;
  }
  constexpr int kWords = sizeof(BadIndex) / sizeof(uint64_t);
  using Words = std::array<uint64_t, kWords>;
  const auto words = std::bit_cast<Words>(badIndex);
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    storeRelaxed(&reinterpret_cast<Words&>(status.badIndex)[word], words[word]);
  }
  storeRelease(&status.badIndices, read + 1);
}

}  // namespace car
