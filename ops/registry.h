// The process's communicators: by handle for the Python class, and by name for the operators.
// Any thread may use it.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "car/communicator.h"

namespace mylib::registry {

using Communicator = std::shared_ptr<car::Communicator>;

int64_t add(Communicator communicator);

/// Takes the name from any other communicator of the same device type.
void bind(int64_t handle, std::string_view name);

/// Returns null if it was removed before.
Communicator remove(int64_t handle);

/// Throws car::Error once it has been removed.
Communicator byHandle(int64_t handle);

/// Prefers the one for `device`. Throws, with the remedy, if there is none of that name.
Communicator byName(std::string_view name, std::optional<car::Device> device);

}  // namespace mylib::registry
