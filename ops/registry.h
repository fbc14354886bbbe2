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

/// Gives the communicator a name, which any other communicator of the same device type loses.
void bind(int64_t handle, std::string_view name);

/// Returns the removed communicator, or null if it was removed before.
Communicator remove(int64_t handle);

/// Throws car::Error if the communicator has been removed.
Communicator byHandle(int64_t handle);

/// Prefers the communicator for `device`. Throws, with the remedy, if there is none of that name.
Communicator byName(std::string_view name, std::optional<car::Device> device);

}  // namespace mylib::registry
