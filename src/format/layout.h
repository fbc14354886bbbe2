// Where a tensor's elements lie, in logical (row-major) order.
#pragma once

#include <cstdint>

#include "format/dtype.h"

namespace car {

/// A tensor has fewer elements than two to this power.
inline constexpr int kCountBits = 48;

/// A tensor without its dimensions of size 1, and with neighbours merged where the strides allow.
/// Dimension 0 is the innermost. Indices past the end wrap around, which is how a bias repeats.
struct Layout {
  /// Throws std::invalid_argument, naming `argument`, if the view is malformed.
  Layout(const TensorView& view, const char* argument);

  /// This tag selects the constructor for a tensor that is only moved, and so may be of bytes.
  struct Moved {};
  Layout(const TensorView& view, const char* argument, Moved /*moved*/);

  CAR_INLINE int64_t offsetOf(int64_t index) const {
    int64_t offset = 0;
    for (int dim = 0; dim < dims; ++dim) {
      offset += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return offset;
  }

  /// An element may lie at any address: those of a mapped safetensors file often do. The bytes are
  /// volatile, or the compiler would merge the two paths into the aligned one.
  template <class Bits>
  CAR_INLINE Bits read(int64_t offset) const {
    if (reinterpret_cast<uintptr_t>(data) % sizeof(Bits) == 0) {
      return reinterpret_cast<const Bits*>(data)[offset];
    }
    const volatile std::byte* element = data + (offset * sizeof(Bits));
    Bits bits = 0;
    for (size_t i = 0; i < sizeof(Bits); ++i) {
      bits |= static_cast<Bits>(element[i]) << (8 * i);
    }
    return bits;
  }

  template <class Bits>
  CAR_INLINE void write(int64_t offset, Bits bits) const {
    if (reinterpret_cast<uintptr_t>(data) % sizeof(Bits) == 0) {
      reinterpret_cast<Bits*>(data)[offset] = bits;
      return;
    }
    volatile std::byte* element = data + (offset * sizeof(Bits));
    for (size_t i = 0; i < sizeof(Bits); ++i) {
      element[i] = static_cast<std::byte>(bits >> (8 * i));
    }
  }

  size_t bytes() const { return count * elementBytes(dtype); }

  /// Whether the tensor is dense, and aligned both to its elements and to `alignment` bytes.
  bool isFlat(size_t alignment = 1) const;

  /// Whether two elements share an address.
  bool repeatsElements() const;

  bool overlaps(const Layout& other) const;
  bool overlaps(const void* begin, size_t bytes) const;

  bool sameElementsAs(const Layout& other) const;

  std::byte* data;
  DType dtype;
  uint8_t bytePoison;
  int64_t count = 1;
  int dims = 0;
  // Only the first `dims` sizes and strides are set: clearing the rest would slow every call.
  int64_t sizes[kCountBits];
  int64_t strides[kCountBits];
};

inline Layout flatLayout(void* data, DType dtype, int64_t count) {
  return {{data, dtype, {&count, 1}}, "a buffer"};
}

}  // namespace car
