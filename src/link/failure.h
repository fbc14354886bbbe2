// Why a call failed: a record that a kernel or a CPU rank writes, and its words for people.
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

  /// Only once `isSet()`.
  const std::string& reason() const { return reason_; }

 private:
  std::mutex mutex_;
  std::string reason_;
  std::atomic<bool> set_{false};
};

}  // namespace car
