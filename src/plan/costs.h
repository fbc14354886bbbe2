// How long a GPU's allreduce is predicted to take. docs/tuning.md has the sources of the figures.
#pragma once

#include "car/tuning.h"

namespace car {

enum class Link : uint8_t { kNvlink, kPcie, kHostMemory };

/// What a rank does in sequence.
struct Path {
  /// A write is one, and a read two.
  int crossings = 0;
  int fences = 0;
  /// In one direction.
  double linkBytes = 0;
  /// Within the GPU, before anything is sent.
  double copiedBytes = 0;
};

/// `isLent` if the peers can read the input where it is.
Path pathOf(Kernel kernel, Link link, int worldSize, size_t bytes, bool isLent = false);

double microsecondsOf(const Path& path, Link link, int worldSize);

}  // namespace car
