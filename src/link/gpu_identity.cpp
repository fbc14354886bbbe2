#include "link/gpu_identity.h"

#include <algorithm>

#include "link/cuda_api.h"

namespace car {

GpuIdentity identityOf(int gpu) {
  cudaDeviceProp properties{};
  checkCuda(cudaGetDeviceProperties(&properties, gpu), "asking about the GPU");
  return {properties.name, {properties.uuid.bytes, sizeof(properties.uuid.bytes)}};
}

bool reachesAnyOverPcie(int gpu, const std::vector<std::string>& uuids) {
  int count = 0;
  checkCuda(cudaGetDeviceCount(&count), "counting the GPUs");
  for (int other = 0; other < count; ++other) {
    int atomics = 1;
    if (other != gpu && std::ranges::count(uuids, identityOf(other).uuid) > 0) {
      checkCuda(
          cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, gpu, other),
          "asking about a link between GPUs");
    }
    if (atomics == 0) {
      return true;
    }
  }
  return false;
}

}  // namespace car
