// The communicator, device and stream that an operator's call goes to.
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

  /// Returns the result of `convert`. If that throws, the call counts as refused.
  template <class Convert>
  auto prepare(const Convert& convert) const {
    try {
      return convert();
    } catch (const std::exception&) {
      communicator->refuseMessages(dst, src, stream);
      throw;
    }
  }

  registry::Communicator communicator;
  car::Device device;
  car::Stream stream;
  /// These are the peers of a send and of a receive. A collective has neither.
  std::optional<int> dst;
  std::optional<int> src;
};

}  // namespace mylib
