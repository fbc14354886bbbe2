#include "link/wait.h"

#include <algorithm>
#include <thread>

#include "car/errors.h"

namespace car {

bool Wait::expired() {
  const auto now = std::chrono::steady_clock::now();
  waited_ += std::min<Seconds>(now - lastLook_, 5 * kTick);
  lastLook_ = now;
  if (waited_ >= nextInterruptCheck_) {
    nextInterruptCheck_ = waited_ + kTick;
    if (patience_.interrupted && patience_.interrupted()) {
      throw Interrupted();
    }
  }
  return waited_ > patience_.timeout;
}

void Wait::pause() const {
  if (waited_ < std::chrono::milliseconds(1)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<Seconds>(waited_ / 16, kTick));
  }
}

}  // namespace car
