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

/// Whether a link to any visible GPU of `uuids` lacks native atomics, which is taken to mean PCIe.
bool reachesAnyOverPcie(int gpu, const std::vector<std::string>& uuids);

}  // namespace car
