// Arrays whose dtype is known only at run time, for steps that run on both host and device.
#pragma once

#include "format/bags.h"

namespace car {

/// A dense array that is aligned to its elements.
struct Cells {
  /// These two are for int32 and int64.
  CAR_INLINE int64_t operator[](int64_t i) const { return Numbers{data, 0, dtype}[i]; }

  CAR_INLINE void set(int64_t i, int64_t value) const {
    if (dtype == DType::kInt32) {
      as<int32_t>()[i] = static_cast<int32_t>(value);
    } else {
      as<int64_t>()[i] = value;
    }
  }

  /// Takes the bits of element `j` of an array that has the same dtype.
  CAR_INLINE void copy(int64_t i, const Cells& from, int64_t j) const {
    visitBits([&]<class Bits>(Bits* bits) { bits[i] = from.as<Bits>()[j]; });
  }

  CAR_INLINE void clear(int64_t i) const {
    visitBits([&](auto* bits) { bits[i] = 0; });
  }

  template <class T>
  CAR_INLINE T* as() const {
    return reinterpret_cast<T*>(data);
  }

  template <class Body>
  CAR_INLINE void visitBits(const Body& body) const {
    if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) {
      body(as<uint16_t>());
    } else if (dtype == DType::kFloat32 || dtype == DType::kInt32) {
      body(as<uint32_t>());
    } else {
      body(as<uint64_t>());
    }
  }

  std::byte* data;
  DType dtype;
};

}  // namespace car
