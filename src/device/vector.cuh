// The 16 bytes that a thread moves at a time, and its accesses to this rank's own memory.
#pragma once

#include "format/numeric.h"

namespace car {

struct alignas(kVectorBytes) Vector {
  uint64_t low;
  uint64_t high;
};

__device__ inline bool isAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

/// Loads a vector, or gives zeros. It is relaxed, since ptxas moves a plain load down to its use.
__device__ inline Vector loadNowIf(bool wanted, const Vector* vector) {
  Vector value{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.cta.global.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(value.low), "+l"(value.high)
      : "l"(vector), "r"(static_cast<int>(wanted))
      : "memory");
  return value;
}

/// Loads a word past the L1 cache. Another kernel on this GPU may be writing it.
__device__ inline int32_t loadWordOr(bool wanted, const void* word, int32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.s32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(word), "r"(static_cast<int>(wanted))
               : "memory");
  return otherwise;
}

__device__ inline uint64_t evictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Works like `loadNowIf`, for data that is not read again, which the L2 cache then drops first.
__device__ inline Vector loadOnceIf(bool wanted, const Vector* vector) {
  Vector value{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;"
      " @p ld.relaxed.cta.global.L2::cache_hint.v2.u64 {%0, %1}, [%2], %4; }"
      : "+l"(value.low), "+l"(value.high)
      : "l"(vector), "r"(static_cast<int>(wanted)), "l"(evictFirst())
      : "memory");
  return value;
}

__device__ inline void prefetchLine(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The store is predicated: an `if` would branch around all the code that only the value needs.
__device__ inline void storeNowIf(bool wanted, Vector* vector, Vector value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.u64 [%0], {%1, %2}; }" ::"l"(vector),
      "l"(value.low), "l"(value.high), "r"(static_cast<int>(wanted))
      : "memory");
}

/// A range of this rank's own memory, aligned to a vector. Its last vector may be cut short.
class LocalSpan {
 public:
  CAR_INLINE LocalSpan(const std::byte* data, uint32_t bytes)
      : data_(reinterpret_cast<Vector*>(const_cast<std::byte*>(data))), bytes_(bytes) {}

  __device__ uint32_t vectors() const { return divideUp<uint32_t>(bytes_, kVectorBytes); }

  /// Loads the vectors at `first`, `first + stride` and so on at once, with zeros beyond the end.
  template <int kCount>
  __device__ __forceinline__ std::array<Vector, kCount> loadRun(uint32_t first,
                                                                uint32_t stride) const {
    std::array<Vector, kCount> run;
    if (first + ((kCount - 1) * stride) < bytes_ / kVectorBytes) [[likely]] {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        run[k] = data_[first + (k * stride)];
      }
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        run[k] = first + (k * stride) < vectors() ? load(first + (k * stride)) : Vector{};
      }
    }
    return run;
  }

  /// Pads a last vector that is cut short with zeros.
  __device__ Vector load(uint32_t index) const {
    if (index >= bytes_ / kVectorBytes) [[unlikely]] {
      return loadEnd(data_ + index, endHalves());
    }
    return data_[index];
  }

  __device__ void store(uint32_t index, Vector value) const {
    if (index < bytes_ / kVectorBytes) [[likely]] {
      data_[index] = value;
    } else {
      storeEnd(data_ + index, endHalves(), value);
    }
  }

 private:
  __device__ uint32_t endHalves() const { return bytes_ % kVectorBytes / sizeof(uint16_t); }

  __device__ __noinline__ static Vector loadEnd(const Vector* end, uint32_t halves) {
    Vector value{};
#pragma unroll 1
    for (uint32_t i = 0; i < halves; ++i) {
      const uint64_t bits = uint64_t{reinterpret_cast<const uint16_t*>(end)[i]} << (i % 4 * 16);
      value.low |= i < 4 ? bits : 0;
      value.high |= i < 4 ? 0 : bits;
    }
    return value;
  }

  __device__ __noinline__ static void storeEnd(Vector* end, uint32_t halves, Vector value) {
#pragma unroll 1
    for (uint32_t i = 0; i < halves; ++i) {
      reinterpret_cast<uint16_t*>(end)[i] = (i < 4 ? value.low : value.high) >> (i % 4 * 16);
    }
  }

  Vector* data_;
  uint32_t bytes_;
};

}  // namespace car
