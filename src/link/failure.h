// The error message for a Failure that a kernel or a CPU rank has written, and a latch for it.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

#include "link/wait.h"
#include "plan/signature.h"

namespace car {

std::string describe(const Failure& failure);
std::string describeRefusals(uint64_t rank, uint64_t ours, uint64_t peer, uint64_t theirs);

/// Keeps the first reason that a communicator failed for. Any thread may use it.
class FailureLatch {
 public:
  void set(const std::string& reason);
  bool isSet() const { return set_.load(std::memory_order_acquire); }

  /// The reason may be read only once `isSet()` is true.
  const std::string& reason() const { return reason_; }

 private:
  std::mutex mutex_;
  std::string reason_;
  std::atomic<bool> set_{false};
};

}  // namespace car
