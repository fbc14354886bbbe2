#include "plan/costs.h"

namespace car {
namespace {

constexpr double kLaunchMicroseconds = 1.5;
constexpr double kCopiedInMicrosecond = 1.25e6;

struct Speed {
  /// Of a crossing, and of a fence.
  double microseconds;
  double bytesInMicrosecond;
};

Speed speedOf(Link link, int worldSize) {
  if (link == Link::kNvlink) {
    // Fitted to published times of 8 H200s.
    return {1.0, 380e3};
  }
  if (link == Link::kPcie) {
    // Assumed.
    return {1.5, 22e3};
  }
  // Measured, with one link for all ranks.
  return {2.5, 42e3 / worldSize};
}

}  // namespace

Path pathOf(Kernel kernel, Link link, int worldSize, size_t bytes, bool isLent) {
  const auto whole = static_cast<double>(bytes);
  const double toAll = whole * (worldSize - 1);
  const double foreignSlices = toAll / worldSize;
  const bool onHost = link == Link::kHostMemory;
  const int staged = isLent && !onHost ? 0 : 1;
  if (kernel == Kernel::kPushOneShot) {
    // On the host, polling and emptying the slots cross the link too.
    return onHost ? Path{2, 0, 3 * toAll} : Path{1, 0, toAll};
  }
  if (kernel == Kernel::kPushTwoShot) {
    return {2, 0, 2 * foreignSlices};
  }
  if (kernel == Kernel::kPullOneShot) {
    return onHost ? Path{4, 1, whole + toAll} : Path{4, staged, toAll, staged * whole};
  }
  // On the host it is streamed, so that its writes overlap its reads.
  return {6, 1 + staged, 2 * foreignSlices, onHost ? 0 : staged * foreignSlices};
}

double microsecondsOf(const Path& path, Link link, int worldSize) {
  const Speed speed = speedOf(link, worldSize);
  return kLaunchMicroseconds + ((path.crossings + path.fences) * speed.microseconds) +
         (path.linkBytes / speed.bytesInMicrosecond) + (path.copiedBytes / kCopiedInMicrosecond);
}

}  // namespace car
