// The ranks of a group that is all on one host.
#pragma once

#include "link/heap.h"
#include "link/roster.h"

namespace car {

struct Neighbours {
  /// Collective. Throws Unavailable on all ranks if they cannot share memory.
  explicit Neighbours(Bootstrap& bootstrap) : mesh(bootstrap), roster(mesh) {
    const auto isGone = [this](int peer) { return roster.isGone(peer); };
    mesh.watch(isGone);
    bootstrap.watch(isGone);
  }

  Mesh mesh;
  Roster roster;
  UserHeaps userHeaps;
};

}  // namespace car
