// A reduction's arithmetic on the 16 bytes that one thread handles at a time.
#pragma once

#include "compute/compute.h"
#include "compute/packed.cuh"

namespace car {

struct alignas(kVectorBytes) Vector {
  uint64_t low;
  uint64_t high;
};

__device__ inline bool isAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

/// Of this rank's own memory, or zeros. Relaxed, since ptxas moves a plain load down to its use.
__device__ inline Vector loadNowIf(bool wanted, const Vector* vector) {
  Vector value{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.cta.global.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(value.low), "+l"(value.high)
      : "l"(vector), "r"(static_cast<int>(wanted))
      : "memory");
  return value;
}

__device__ inline uint64_t evictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// The same for data that is not read again, which the L2 cache then drops first.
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

/// Of this rank's own memory, into the L2 cache.
__device__ inline void prefetchLine(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// To this rank's own memory. After an `if`, the compiler would branch around all that only the
/// value needs.
__device__ inline void storeNowIf(bool wanted, Vector* vector, Vector value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.u64 [%0], {%1, %2}; }" ::"l"(vector),
      "l"(value.low), "l"(value.high), "r"(static_cast<int>(wanted))
      : "memory");
}

/// This rank's own memory: `bytes` bytes, aligned to a vector. The last vector may be cut short.
class LocalSpan {
 public:
  CAR_INLINE LocalSpan(const std::byte* data, uint32_t bytes)
      : data_(reinterpret_cast<Vector*>(const_cast<std::byte*>(data))), bytes_(bytes) {}

  __device__ uint32_t vectors() const { return divideUp<uint32_t>(bytes_, kVectorBytes); }

  /// Loads the vectors at `first`, `first + stride` and so on, all at once. Those beyond the end
  /// are zeros.
  template <int kCount>
  __device__ __forceinline__ Run<Vector, kCount> loadRun(uint32_t first, uint32_t stride) const {
    Run<Vector, kCount> run;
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

  /// Pads with zeros.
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

/// The running result of one vector.
template <class T>
class Partial {
 public:
  static constexpr int kLanes = kVectorBytes / sizeof(T);

  Partial() = default;

  __device__ explicit Partial(const Run<float, kLanes>& decoded) {
    forEachLane([&](int lane) { lanes_[lane] = decoded[lane]; });
  }

  __device__ explicit Partial(Vector first) : lanes_(widened(bitCast<Elements>(first))) {}

  __device__ void plus(Vector next) {
    const auto elements = widened(bitCast<Elements>(next));
    forEachLane([&](int lane) { lanes_[lane] = add(lanes_[lane], elements[lane]); });
  }

  __device__ void keepExtreme(Vector next, bool largest) {
    const auto elements = widened(bitCast<Elements>(next));
    forEachLane([&](int lane) { lanes_[lane] = extremum(lanes_[lane], elements[lane], largest); });
  }

  __device__ void combine(Vector next, ReduceOp op) {
    if (isExtremum(op)) {
      keepExtreme(next, op == ReduceOp::kMax);
    } else {
      plus(next);
    }
  }

  /// Averages, adds the bias and rounds. `index` is this vector's place in the result.
  __device__ Vector finish(const Reduction& reduction, int sources, uint32_t index) {
    if constexpr (!std::is_integral_v<T>) {
      if (reduction.op == ReduceOp::kAvg) [[unlikely]] {
        forEachLane([&](int lane) { lanes_[lane] = average(lanes_[lane], sources); });
      }
    }
    if (const Bias& bias = reduction.bias; bias.data != nullptr) {
      const LocalSpan values(bias.data, bias.period * sizeof(T));
      plus(values.load(((bias.phase / kLanes) + index) % values.vectors()));
    }
    return bitCast<Vector>(narrowed<T>(lanes_));
  }

 private:
  using Elements = Packed<T, kLanes>;

  template <class Body>
  __device__ static void forEachLane(const Body& body) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      body(lane);
    }
  }

  Packed<Accumulator<T>, kLanes> lanes_;
};

/// Adding it changes no bit: -0, or 0 for integers.
template <class T>
__device__ constexpr Vector neutral() {
  uint64_t signs = 0;
  for (size_t bit = 8 * sizeof(T); !std::is_integral_v<T> && bit <= 64; bit += 8 * sizeof(T)) {
    signs |= uint64_t{1} << (bit - 1);
  }
  return {signs, signs};
}

/// Reduces the first `sources` of `values`. The rest are `neutral`, so that a sum has no branch.
template <class T, int kCapacity>
__device__ __forceinline__ Vector reduceVectors(const Vector (&values)[kCapacity], int sources,
                                                const Reduction& reduction, uint32_t index) {
  Partial<T> partial(values[0]);
  if (isExtremum(reduction.op)) [[unlikely]] {
#pragma unroll
    for (int source = 1; source < kCapacity; ++source) {
      if (source < sources) {
        partial.keepExtreme(values[source], reduction.op == ReduceOp::kMax);
      }
    }
  } else {
#pragma unroll
    for (int source = 1; source < kCapacity; ++source) {
      partial.plus(values[source]);
    }
  }
  return partial.finish(reduction, sources, index);
}

/// What a failed call leaves in every byte: all ones is a NaN in each floating type.
CAR_INLINE constexpr uint64_t poisonFor(DType dtype) {
  return dtype == DType::kInt32 || dtype == DType::kInt64 ? 0 : ~uint64_t{0};
}

/// The same for a tensor that may be of bytes.
CAR_INLINE constexpr uint64_t poisonFor(DType dtype, uint8_t bytePoison) {
  return dtype == DType::kByte ? bytePoison * uint64_t{0x0101010101010101} : poisonFor(dtype);
}

}  // namespace car
