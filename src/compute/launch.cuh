// Launching kernels, and loading them ahead of their first launch.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>

#include "device/thread_range.cuh"
#include "link/cuda_kernels.h"

/// A kernel's parameter that is only read, and so may be referred to without a copy.
#define CAR_PARAMETER const __grid_constant__

namespace car {

struct Launch {
  /// Returns a grid with a block for each `inBlock` items, of 1 to `mostBlocks` blocks.
  static Launch covering(int64_t items, int64_t inBlock, unsigned threads, cudaStream_t stream,
                         int64_t mostBlocks = INT32_MAX) {
    return {static_cast<unsigned>(std::clamp<int64_t>(divideUp(items, inBlock), 1, mostBlocks)),
            threads, stream};
  }

  dim3 blocks = 1;
  unsigned threads = 1;
  cudaStream_t stream = nullptr;
  /// A dependent kernel may start before the one ahead of it ends. It must call `pdlWait`.
  bool dependent = false;
  unsigned sharedBytes = 0;
  /// This many neighbouring blocks form a cluster. More than one needs Hopper.
  unsigned cluster = 1;
};

/// Naming a kernel here lists it with the kernel loader when the library is loaded.
template <auto kKernel, int kCapacity, int kSharedBytes>
inline const bool kIsListed =
    listKernel({reinterpret_cast<const void*>(kKernel), kCapacity, kSharedBytes});

template <class... Parameters>
void launchWith(void (*kernel)(Parameters...), const Launch& how,
                const std::type_identity_t<Parameters>&... arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned used = 0;
  if (how.dependent) {
    attributes[used].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[used++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster > 1) {
    attributes[used].id = cudaLaunchAttributeClusterDimension;
    attributes[used++].val.clusterDim = {how.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = how.blocks,
                                  .blockDim = how.threads,
                                  .dynamicSmemBytes = how.sharedBytes,
                                  .stream = how.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = used};
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  checkCuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers),
            "launching a kernel");
}

/// Launches a kernel. Set-up preloads every kernel that is launched through here, for the groups
/// that `kCapacity` names, with room for `kSharedBytes` of dynamic shared memory.
template <auto kKernel, int kCapacity = kForAllGroups, int kSharedBytes = 0, class... Arguments>
void launch(const Launch& how, const Arguments&... arguments) {
  static_cast<void>(kIsListed<kKernel, kCapacity, kSharedBytes>);
  launchWith(kKernel, how, arguments...);
}

/// Calls `body.template operator()<kCapacity>()` with the capacity that a group's kernels have.
template <class Body>
auto withCapacity(int worldSize, const Body& body) {
  if (worldSize <= 2) {
    return body.template operator()<2>();
  }
  return worldSize <= 4 ? body.template operator()<4>() : body.template operator()<kMaxPeers>();
}

}  // namespace car
