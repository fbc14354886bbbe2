// Launching kernels, and walking a range with a whole grid.
#pragma once

#include <cuda_runtime.h>

#include "link/cuda_api.h"

namespace car {

inline constexpr int kWarp = 32;

struct Launch {
  unsigned blocks = 1;
  unsigned threads = 1;
  cudaStream_t stream = nullptr;
  /// Lets the kernel start before the one ahead of it ends. It must call `awaitEarlierKernels`.
  bool dependent = false;
  unsigned sharedBytes = 0;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& how,
            const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = how.blocks,
                                  .blockDim = how.threads,
                                  .dynamicSmemBytes = how.sharedBytes,
                                  .stream = how.stream,
                                  .attrs = &overlap,
                                  .numAttrs = how.dependent ? 1U : 0U};
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  checkCuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers),
            "launching a kernel");
}

/// CUDA loads a kernel at its first use, and may wait for running ones to do so. That could be a
/// wait for a peer, which nothing would interrupt. So all are loaded during set-up.
template <class... Parameters>
cudaFuncAttributes preload(void (*kernel)(Parameters...), int sharedBytes = 0) {
  if (sharedBytes > 0) {
    checkCuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sharedBytes),
        "reserving a kernel's shared memory");
  }
  cudaFuncAttributes attributes{};
  checkCuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes;
}

__device__ inline uint32_t laneInWarp() {
  return threadIdx.x % kWarp;
}

__device__ inline uint32_t threadInGrid() {
  return (blockIdx.x * blockDim.x) + threadIdx.x;
}

__device__ inline uint32_t threadsInGrid() {
  return gridDim.x * blockDim.x;
}

/// Of a word in each cache line.
template <class Argument>
__device__ __forceinline__ uint32_t sampleOf(const Argument& argument) {
  constexpr size_t kWords = sizeof(Argument) / sizeof(uint32_t);
  constexpr size_t kWordsInLine = 16;
  uint32_t sample = 0;
  if constexpr (kWords > 0) {
    const auto* words = reinterpret_cast<const uint32_t*>(&argument);
#pragma unroll
    for (size_t word = 0; word < kWords - 1; word += kWordsInLine) {
      sample += words[word];
    }
    sample += words[kWords - 1];
  }
  return sample;
}

/// Returns once the kernels ahead on the stream have ended and their writes are visible. Meanwhile
/// it draws some of the kernel's arguments into the constant cache.
template <class... Arguments>
__device__ __forceinline__ void awaitEarlierKernels([[maybe_unused]] const Arguments&... needed) {
#if __CUDA_ARCH__ >= 900
  // Any use will do that the compiler can neither drop nor postpone.
  if ((sampleOf(needed) + ... + 0U) == 1) {
    __nanosleep(0);
  }
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Only once the peers' blocks are known to run: an early successor could take the room that a peer
/// on the same GPU needs in order to answer.
__device__ inline void admitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace car
