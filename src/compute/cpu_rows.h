// A matrix of running sums in host memory, for the sparse allreduce.
#pragma once

#include <memory>

#include "compute/cpu_compute.h"

namespace car {

class RowSums {
 public:
  /// For values of `dtype`, in the type that those are summed in. Each sum starts as -0, which
  /// changes no bit of the first value.
  RowSums(DType dtype, int64_t rows, int64_t width);

  static DType typeFor(DType dtype) { return elementBytes(dtype) == 2 ? DType::kFloat32 : dtype; }

  DType dtype() const { return dtype_; }
  std::byte* data() const { return data_.get(); }
  int64_t count() const { return count_; }

  /// Adds row i of `values`, which has `width` aligned elements of `dtype`, to row `places[i]`.
  void add(DType dtype, const std::byte* values, int64_t width, std::span<const int64_t> places);

  void average(int sources);

  /// Rounds the first `width` sums of each row.
  void store(DType dtype, std::byte* output, int64_t width) const;

 private:
  DType dtype_;
  int64_t width_;
  int64_t count_;
  std::unique_ptr<std::byte[]> data_;
};

}  // namespace car
