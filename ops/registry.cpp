#include "registry.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace mylib::registry {
namespace {

constexpr const char* kClosed = "is closed; call mylib.init again";

struct Table {
  std::mutex mutex;
  int64_t lastHandle = 0;
  std::map<int64_t, Communicator> byHandle;
  /// Each name has a communicator for each device type. A name stays after they are closed, so that
  /// the error can say so.
  std::map<std::string, std::array<Communicator, 2>, std::less<>> byName;
};

// The table is never destroyed, because CUDA may be gone by the time the process exits.
Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

[[noreturn]] void throwUnknown(std::string_view name) {
  const std::string quoted = "group_name '" + std::string(name) + "'";
  if (table().byName.contains(name)) {
    throw car::Error("the communicator for " + quoted + " " + kClosed);
  }
  std::string known;
  for (const auto& [other, communicators] : table().byName) {
    if (communicators[0] || communicators[1]) {
      known += (known.empty() ? "'" : ", '") + other + "'";
    }
  }
  if (known.empty()) {
    throw car::Error("there is no communicator for " + quoted + "; call mylib.init first");
  }
  throw std::invalid_argument(quoted + " is unknown; use one of " + known +
                              ", or call mylib.init for that group");
}

}  // namespace

int64_t add(Communicator communicator) {
  const std::scoped_lock lock(table().mutex);
  table().byHandle[++table().lastHandle] = std::move(communicator);
  return table().lastHandle;
}

void bind(int64_t handle, std::string_view name) {
  const Communicator communicator = byHandle(handle);
  const std::scoped_lock lock(table().mutex);
  table().byName[std::string(name)].at(static_cast<size_t>(communicator->device().type)) =
      communicator;
}

Communicator remove(int64_t handle) {
  const std::scoped_lock lock(table().mutex);
  const auto node = table().byHandle.extract(handle);
  if (!node) {
    return nullptr;
  }
  for (auto& [name, communicators] : table().byName) {
    std::ranges::replace(communicators, node.mapped(), nullptr);
  }
  return node.mapped();
}

Communicator byHandle(int64_t handle) {
  const std::scoped_lock lock(table().mutex);
  const auto found = table().byHandle.find(handle);
  if (found == table().byHandle.end()) {
    throw car::Error(std::string("the communicator ") + kClosed);
  }
  return found->second;
}

Communicator byName(std::string_view name, std::optional<car::Device> device) {
  const std::scoped_lock lock(table().mutex);
  if (const auto found = table().byName.find(name); found != table().byName.end()) {
    const auto preferred = static_cast<size_t>(device.value_or(car::Device{}).type);
    for (const size_t type : {preferred, 1 - preferred}) {
      if (const Communicator& communicator = found->second.at(type)) {
        return communicator;
      }
    }
  }
  throwUnknown(name);
}

}  // namespace mylib::registry
