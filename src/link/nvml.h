// Asks NVML about GPUs that CUDA hides from this process, as under Ray and Slurm. Its interface is
// declared here and found at run time, so that a build needs no NVML.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace car::nvml {

using Device = struct Opaque*;
using Result = int;

inline constexpr Result kSuccess = 0;
inline constexpr int kNvlinkCapability = 2;
inline constexpr int kCapable = 0;
inline constexpr int kActive = 1;
inline constexpr unsigned kMaxLinks = 18;

struct Api {
  Result (*deviceByUuid)(const char*, Device*);
  Result (*peerStatus)(Device, Device, int capability, int* status);
  Result (*linkState)(Device, unsigned link, int* state);
};

/// Returns nothing if NVML is missing or does not start.
std::optional<Api> findApi();

/// Whether NVML knows that no NVLink joins `own` to one of `peers`. All are UUIDs in raw bytes.
bool lacksNvlinkToAny(const Api& api, const std::string& own,
                      const std::vector<std::string>& peers);

}  // namespace car::nvml
