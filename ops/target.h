// The communicator that a call has reached.
#pragma once

#include "arguments.h"
#include "registry.h"

namespace mylib {

class Target {
 public:
  Target(const Text& groupName, const Tensor& first)
      : communicator(registry::byName(groupName.view(), first.device())),
        device(communicator->device()),
        stream(currentStream(device)) {}

  /// Returns what `convert` does. If that throws, the call counts as refused.
  template <class Convert>
  auto prepare(const Convert& convert) const {
    try {
      return convert();
    } catch (const std::exception&) {
      communicator->refuse(stream);
      throw;
    }
  }

  registry::Communicator communicator;
  car::Device device;
  car::Stream stream;
};

}  // namespace mylib
