// Which ranks of this host are still there.
#pragma once

#include <future>
#include <thread>

#include "link/heap.h"

namespace car {

/// Each rank has a thread hold a robust mutex in shared memory. The kernel releases it when the
/// process dies. A forked child does not inherit it, and a stopped process keeps it.
class Roster {
 public:
  /// Collective.
  explicit Roster(Mesh& mesh);

  /// Whether `peer` has died or left. Any thread may ask.
  bool isGone(int peer) const;

  /// From here on, peers see this rank as gone.
  void leave() { keeper_.release(); }

 private:
  class Keeper {
   public:
    Keeper() = default;
    Keeper(const Keeper&) = delete;
    Keeper& operator=(const Keeper&) = delete;
    ~Keeper() { release(); }

    void hold(Mapping seat);
    void release();

   private:
    std::promise<void> released_;
    std::thread thread_;
  };

  int rank_;
  Keeper keeper_;
  Heap seats_;
};

}  // namespace car
