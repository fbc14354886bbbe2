// Runs a staged form's local steps on the CPU. gpu_steps.cuh has the same methods for a GPU, so the
// forms and their steps are written once. A step is a function of an item's number, or of a team of
// threads and a tile's number.
#pragma once

#include <algorithm>

#include "operators/batches/team.h"
#include "operators/redistribute/redistribute.h"

namespace car {

class HostSteps {
 public:
  explicit HostSteps(const CpuCall& on) : on_(on) {}

  /// These three come before the exchange, where a lack of memory only refuses the call.
  Borrowed borrow(size_t bytes) const { return beforeSending(on_.memory).borrow(bytes); }

  Borrowed flat(const Layout& tensor) const {
    return flattened(tensor, on_.compute, beforeSending(on_.memory));
  }

  template <class T>
  Borrowed upload(const std::vector<T>& table) const {
    Borrowed copy = borrow(table.size() * sizeof(T));
    std::ranges::copy(table, reinterpret_cast<T*>(copy.get()));
    return copy;
  }

  template <class Step>
  void forEach(int64_t items, const Step& step) const {
    for (int64_t item = 0; item < items; ++item) {
      step(item);
    }
  }

  template <class Step>
  void forEachTile(int64_t tiles, const Step& step) const {
    forEach(tiles, [&](int64_t tile) { step(LoneThread(), tile); });
  }

  void exchange(const Rearrangement& call) const { call.runOnCpu(on_); }

 private:
  const CpuCall& on_;
};

}  // namespace car
