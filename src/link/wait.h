// Deadlines for waits on the host.
#pragma once

#include <chrono>
#include <functional>

#include "device/status.h"

namespace car {

using Seconds = std::chrono::duration<double>;

/// A sleeping wait checks its deadline, and the watchdog wakes, once in this time.
inline constexpr std::chrono::milliseconds kTick{kTickMs};

struct Patience {
  Seconds timeout;
  std::function<bool()> interrupted;
};

/// The deadline of one wait. A long gap between two checks counts as a short one, so a job that is
/// stopped as a whole and then continued does not time out.
class Wait {
 public:
  explicit Wait(const Patience& patience) : patience_(patience) {}

  /// Returns whether the timeout has passed. Throws Interrupted if the user asks for that.
  bool expired();

  Seconds waited() const { return waited_; }

  /// Yields at first, then sleeps for longer as the wait goes on.
  void pause() const;

 private:
  const Patience& patience_;
  std::chrono::steady_clock::time_point lastLook_ = std::chrono::steady_clock::now();
  Seconds waited_{0};
  Seconds nextInterruptCheck_ = kTick;
};

}  // namespace car
