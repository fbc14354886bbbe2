// The jagged layout of a batch of bags: indices, and offsets into them, table by table.
#pragma once

#include <optional>

#include "format/element.h"
#include "format/layout.h"

namespace car {

/// Reads a tensor of any layout, element by element.
class Elements {
 public:
  explicit Elements(const Layout& layout) : layout_(layout), flat_(layout.isFlat()) {}

  const Layout& layout() const { return layout_; }
  CAR_INLINE int64_t size() const { return layout_.count; }

  /// Returns element `i` of an int32 or int64 tensor.
  CAR_INLINE int64_t operator[](int64_t i) const {
    return layout_.dtype == DType::kInt32 ? at<int32_t, uint32_t>(i) : at<int64_t, uint64_t>(i);
  }

  template <class Body>
  CAR_INLINE void forEach(int64_t begin, int64_t end, const Body& body) const {
    const auto over = [&](const auto& integers) {
      for (int64_t i = begin; i < end; ++i) {
        body(i, integers[i]);
      }
    };
    if (!flat_) {
      over(*this);
    } else if (layout_.dtype == DType::kInt32) {
      over(reinterpret_cast<const int32_t*>(layout_.data));
    } else {
      over(reinterpret_cast<const int64_t*>(layout_.data));
    }
  }

  /// Returns element `i` of a floating tensor.
  CAR_INLINE double number(int64_t i) const {
    if (layout_.dtype == DType::kFloat32) {
      return at<float, uint32_t>(i);
    }
    if (layout_.dtype == DType::kFloat64) {
      return at<double, uint64_t>(i);
    }
    return layout_.dtype == DType::kFloat16 ? widen(at<Float16, uint16_t>(i))
                                            : widen(at<BFloat16, uint16_t>(i));
  }

 private:
  template <class T, class Bits>
  CAR_INLINE T at(int64_t i) const {
    return flat_ ? reinterpret_cast<const T*>(layout_.data)[i]
                 : std::bit_cast<T>(layout_.read<Bits>(layout_.offsetOf(i)));
  }

  Layout layout_;
  bool flat_;
};

/// A flat tensor, in few enough bytes for a kernel's arguments.
struct Numbers {
  /// Returns element `i` of an int32 or int64 tensor.
  CAR_INLINE int64_t operator[](int64_t i) const {
    return dtype == DType::kInt32 ? reinterpret_cast<const int32_t*>(data)[i]
                                  : reinterpret_cast<const int64_t*>(data)[i];
  }

  /// Calls `body` with a typed pointer to the integers, so that the dtype is tested only once.
  template <class Body>
  CAR_INLINE void visitIntegers(const Body& body) const {
    dtype == DType::kInt32 ? body(reinterpret_cast<const int32_t*>(data))
                           : body(reinterpret_cast<const int64_t*>(data));
  }

  const std::byte* data;
  int64_t count;
  DType dtype;
};

/// A row of float32 or float64 sums for each sample. A scattered batch has one part for each rank.
struct Sums {
  /// Returns where a sample's row starts. That offset and `partStride` are in elements.
  CAR_INLINE int64_t startOf(int64_t sample) const {
    if (sample < samplesInPart) {
      return sample * width;
    }
    return (sample / samplesInPart * partStride) + (sample % samplesInPart * width);
  }

  std::byte* data;
  DType dtype;
  int64_t width;
  int64_t samplesInPart;
  int64_t partStride;
};

/// Bag `table * batch + sample` has the indices from its `start` up to the next one's.
struct Bags {
  Elements indices;
  Elements offsets;
  std::optional<Elements> weights;
  int64_t batch;
  std::optional<int64_t> padding;

  int64_t start(int64_t bag) const { return bag < offsets.size() ? offsets[bag] : indices.size(); }

  /// Returns what a mean divides by: the number of the bag's indices that are not padding.
  int64_t sizeOf(int64_t bag) const {
    int64_t size = start(bag + 1) - start(bag);
    for (int64_t i = start(bag); padding && i < start(bag + 1); ++i) {
      size -= indices[i] == padding ? 1 : 0;
    }
    return size;
  }
};

}  // namespace car
