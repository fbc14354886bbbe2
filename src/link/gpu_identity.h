// Which GPU a rank has, and what joins it to the others.
#pragma once

#include <string>
#include <vector>

namespace car {

struct GpuIdentity {
  std::string name;
  /// Its raw bytes.
  std::string uuid;
};

GpuIdentity identityOf(int gpu);

/// Among those of `uuids` that this process sees. A link without native atomics is taken for PCIe.
bool reachesAnyOverPcie(int gpu, const std::vector<std::string>& uuids);

}  // namespace car
