#include "compute/cpu_rows.h"

#include "compute/cpu_tiles.h"

namespace car {
namespace {

// Calls `body(T{}, sums)` for a dtype that is summed in those.
template <class Body>
void withSums(DType dtype, std::byte* sums, const Body& body) {
  visit(dtype, [&]<class T>(T type) {
    vectorized(bestVectorLevel(), [&] { body(type, reinterpret_cast<Accumulator<T>*>(sums)); });
  });
}

}  // namespace

RowSums::RowSums(DType dtype, int64_t rows, int64_t width)
    : dtype_(typeFor(dtype)),
      width_(width),
      count_(rows * width),
      data_(std::make_unique_for_overwrite<std::byte[]>(count_ * elementBytes(dtype_))) {
  withSums(dtype_, data(), [&]<class A>(auto /*type*/, A* sums) {
    std::fill_n(sums, count_, static_cast<A>(-0.0));
  });
}

void RowSums::add(DType dtype, const std::byte* values, int64_t width,
                  std::span<const int64_t> places) {
  withSums(dtype, data(), [&]<class T>(T /*type*/, auto* sums) {
    const T* row = reinterpret_cast<const T*>(values);
    for (const int64_t place : places) {
      addTo(sums + (place * width_), row, width);
      row += width;
    }
  });
}

void RowSums::average(int sources) {
  withSums(dtype_, data(), [sources, count = count_](auto /*type*/, auto* sums) {
    for (int64_t i = 0; i < count; ++i) {
      sums[i] = car::average(sums[i], sources);
    }
  });
}

void RowSums::store(DType dtype, std::byte* output, int64_t width) const {
  withSums(dtype, data(), [&]<class T>(T /*type*/, auto* sums) {
    T* row = reinterpret_cast<T*>(output);
    for (int64_t begin = 0; begin < count_; begin += width_, row += width) {
      std::transform(sums + begin, sums + begin + width, row,
                     [](auto sum) { return narrow<T>(sum); });
    }
  });
}

}  // namespace car
