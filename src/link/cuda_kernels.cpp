#include "link/cuda_kernels.h"

#include <vector>

namespace car {
namespace {

std::vector<ListedKernel>& listed() {
  static std::vector<ListedKernel> kernels;
  return kernels;
}

}  // namespace

bool listKernel(const ListedKernel& kernel) noexcept {
  listed().push_back(kernel);
  return true;
}

bool preloadKernels(int capacity) {
  bool allWait = true;
  for (const auto& [function, itsCapacity, sharedBytes] : listed()) {
    if (itsCapacity != capacity) {
      continue;
    }
    if (sharedBytes > 0) {
      checkCuda(
          cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, sharedBytes),
          "reserving a kernel's shared memory");
    }
    cudaFuncAttributes attributes{};
    checkCuda(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
    allWait &= attributes.ptxVersion >= 90;
  }
  return allWait;
}

}  // namespace car
