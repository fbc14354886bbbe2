#include "link/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <string_view>

namespace car::nvml {
namespace {

std::string textOf(const std::string& uuid) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) {
      text += '-';
    }
    const auto byte = static_cast<unsigned char>(uuid[i]);
    text += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return text;
}

Device deviceOrNull(const Api& api, const std::string& uuid) {
  Device device = nullptr;
  return api.deviceByUuid(textOf(uuid).c_str(), &device) == kSuccess ? device : nullptr;
}

bool hasAnyNvlink(const Api& api, Device device) {
  for (unsigned link = 0; link < kMaxLinks; ++link) {
    if (int state = 0; api.linkState(device, link, &state) == kSuccess && state == kActive) {
      return true;
    }
  }
  return false;
}

std::optional<Api> load() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  Result (*start)() = nullptr;
  Api api{};
  const bool works = library != nullptr && find(start, "nvmlInit_v2") &&
                     find(api.deviceByUuid, "nvmlDeviceGetHandleByUUID") &&
                     find(api.peerStatus, "nvmlDeviceGetP2PStatus") &&
                     find(api.linkState, "nvmlDeviceGetNvLinkState") && start() == kSuccess;
  return works ? std::optional(api) : std::nullopt;
}

}  // namespace

std::optional<Api> findApi() {
  static const std::optional<Api> kFound = load();
  return kFound;
}

bool lacksNvlinkToAny(const Api& api, const std::string& own,
                      const std::vector<std::string>& peers) {
  Device ours = deviceOrNull(api, own);
  return ours != nullptr && std::ranges::any_of(peers, [&](const std::string& peer) {
           Device theirs = deviceOrNull(api, peer);
           int status = kCapable;
           if (theirs != nullptr &&
               api.peerStatus(ours, theirs, kNvlinkCapability, &status) == kSuccess) {
             return status != kCapable;
           }
           // A container may hide the peer from NVML too.
           return !hasAnyNvlink(api, ours);
         });
}

}  // namespace car::nvml
