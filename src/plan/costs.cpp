#include "plan/costs.h"

namespace car {
namespace {

constexpr double kLaunchMicroseconds = 1.5;
constexpr double kCopiedInMicrosecond = 1.25e6;

struct Speed {
  /// A crossing and a fence each take this long.
  double microseconds;
  double bytesInMicrosecond;
};

Speed speedOf(Link link, int worldSize, bool takesTurns) {
  if (link == Link::kNvlink) {
    // These figures are fitted to published times of 8 H200s.
    return {1.0, 380e3};
  }
  if (link == Link::kPcie) {
    // The latency is assumed. The bandwidths are those of NVIDIA/nccl#1603, through a host bridge.
    return {1.5, worldSize == 2 || takesTurns ? 22e3 : 2e3};
  }
  // These figures were measured, with one link for all ranks.
  return {2.5, 42e3 / worldSize};
}

double toAllPeers(const Transfer& transfer) {
  return transfer.bytes * (transfer.worldSize - 1);
}

}  // namespace

Path pushedOnce(const Transfer& transfer) {
  // On the host, polling and emptying the slots cross the link too.
  return transfer.link == Link::kHostMemory ? Path{2, 0, 3 * toAllPeers(transfer)}
                                            : Path{1, 0, toAllPeers(transfer)};
}

Path pushedTwice(const Transfer& transfer) {
  return {2, 0, 2 * toAllPeers(transfer) / transfer.worldSize};
}

Path pulledOnce(const Transfer& transfer) {
  const int staged = transfer.inPlace ? 0 : 1;
  return transfer.link == Link::kHostMemory
             ? Path{4, 1, transfer.bytes + toAllPeers(transfer)}
             : Path{4, staged, toAllPeers(transfer), staged * transfer.bytes};
}

Path pulledTwice(const Transfer& transfer) {
  const double foreignSlices = toAllPeers(transfer) / transfer.worldSize;
  const int staged = transfer.inPlace ? 0 : 1;
  // With heaps on the host, the kernel is streamed, so that its writes overlap its reads.
  return transfer.link == Link::kHostMemory
             ? Path{6, 2, 2 * foreignSlices}
             : Path{6, 1 + staged, 2 * foreignSlices, staged * foreignSlices};
}

Path pushedInTurns(const Transfer& transfer) {
  // A flag follows each turn of both shots, and another stands between the shots.
  const int flags = (2 * (transfer.worldSize - 1)) + 1;
  const double linkBytes = 2 * toAllPeers(transfer) / transfer.worldSize;
  return {1 + flags, flags, linkBytes, 2 * transfer.bytes, true};
}

double microsecondsOf(const Path& path, Link link, int worldSize) {
  const Speed speed = speedOf(link, worldSize, path.takesTurns);
  return kLaunchMicroseconds + ((path.crossings + path.fences) * speed.microseconds) +
         (path.linkBytes / speed.bytesInMicrosecond) + (path.copiedBytes / kCopiedInMicrosecond);
}

}  // namespace car
