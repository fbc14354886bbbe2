// Which GPU a rank has, and what joins it to the others.
#pragma once

#include <string>
#include <vector>

namespace car {

struct GpuIdentity {
  std::string name;
  /// The UUID is in raw bytes.
  std::string uuid;
};

GpuIdentity identityOf(int gpu);

/// Whether any of the host's GPUs in `uuids` is reached over PCIe. A link to a visible GPU is taken
/// for PCIe if it lacks native atomics, and NVML is asked about the others.
bool reachesAnyOverPcie(int gpu, const std::vector<std::string>& uuids);

}  // namespace car
