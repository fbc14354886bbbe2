#include "link/gpu_identity.h"

#include "link/cuda_api.h"
#include "link/nvml.h"

namespace car {

GpuIdentity identityOf(int gpu) {
  cudaDeviceProp properties{};
  checkCuda(cudaGetDeviceProperties(&properties, gpu), "asking about the GPU");
  return {properties.name, {properties.uuid.bytes, sizeof(properties.uuid.bytes)}};
}

bool reachesAnyOverPcie(int gpu, const std::vector<std::string>& uuids) {
  int count = 0;
  checkCuda(cudaGetDeviceCount(&count), "counting the GPUs");
  std::vector<std::string> hidden = uuids;
  for (int other = 0; other < count; ++other) {
    int atomics = 1;
    if (std::erase(hidden, identityOf(other).uuid) > 0 && other != gpu) {
      checkCuda(
          cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, gpu, other),
          "asking about a link between GPUs");
    }
    if (atomics == 0) {
      return true;
    }
  }
  const auto api = hidden.empty() ? std::nullopt : nvml::findApi();
  return api && nvml::lacksNvlinkToAny(*api, identityOf(gpu).uuid, hidden);
}

}  // namespace car
