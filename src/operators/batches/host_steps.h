// Runs a staged form's local steps on the CPU. gpu_steps.cuh has the same methods for a GPU, so the
// forms and their steps are written once. A step is a function of an item's number.
#pragma once

#include <cstring>
#include <numeric>

#include "format/bad_index.h"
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

  /// Replaces each value with the sum of those before it.
  static void scan(int64_t* values, int64_t count) {
    std::exclusive_scan(values, values + count, values, int64_t{0});
  }

  void exchange(const Rearrangement& call) const { call.runOnCpu(on_); }

  static void report(const Finding* finding) {
    if (finding->isBad != 0) {
      throwBadIndex(finding->badIndex);
    }
  }

 private:
  const CpuCall& on_;
};

}  // namespace car
