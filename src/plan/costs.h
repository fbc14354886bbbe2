// How long a GPU's allreduce is predicted to take. docs/tuning.md has the sources of the figures.
#pragma once

#include <cstdint>

namespace car {

enum class Link : uint8_t { kNvlink, kPcie, kHostMemory };

/// The critical path of an algorithm: what one rank does in sequence.
struct Path {
  /// A write crosses the link once, and a read twice.
  int crossings = 0;
  int fences = 0;
  /// These bytes cross the link in one direction.
  double linkBytes = 0;
  /// These bytes are copied within the GPU, while nothing is sent.
  double copiedBytes = 0;
  /// Whether the rank talks to one peer at a time, and not to all at once.
  bool takesTurns = false;
};

struct Transfer {
  Link link;
  int worldSize;
  double bytes;
  /// Whether the peers can read the input where it is.
  bool inPlace = false;
};

Path pushedOnce(const Transfer& transfer);
Path pushedTwice(const Transfer& transfer);
Path pulledOnce(const Transfer& transfer);
Path pulledTwice(const Transfer& transfer);
Path pushedInTurns(const Transfer& transfer);

double microsecondsOf(const Path& path, Link link, int worldSize);

}  // namespace car
