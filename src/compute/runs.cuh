// Loads and stores of a thread's few neighbouring elements, at any address that suits their type.
#pragma once

#include "compute/vector.cuh"

namespace car {

template <class T, int kCount>
__device__ __forceinline__ bool isWholeVectors(const T* address, int begin, int end) {
  static_assert(sizeof(T) * kCount % kVectorBytes == 0);
  return begin <= 0 && end >= kCount && isAligned(address);
}

/// Reads only the elements from `begin` up to `end`. The others are `otherwise`.
template <int kCount, class T>
__device__ __forceinline__ std::array<T, kCount> loadElements(const T* from, int begin, int end,
                                                              T otherwise = {}) {
  if (isWholeVectors<T, kCount>(from, begin, end)) [[likely]] {
    using Vectors = std::array<Vector, sizeof(T) * kCount / kVectorBytes>;
    const Vectors vectors = *reinterpret_cast<const Vectors*>(from);
    return std::bit_cast<std::array<T, kCount>>(vectors);
  }
  std::array<T, kCount> run;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    run[i] = i >= begin && i < end ? from[i] : otherwise;
  }
  return run;
}

/// Writes only the elements from `begin` up to `end`.
template <class T, size_t kCount>
__device__ __forceinline__ void storeRun(T* to, const std::array<T, kCount>& run, int begin,
                                         int end) {
  if (isWholeVectors<T, kCount>(to, begin, end)) [[likely]] {
    using Vectors = std::array<Vector, sizeof(T) * kCount / kVectorBytes>;
    *reinterpret_cast<Vectors*>(to) = std::bit_cast<Vectors>(run);
    return;
  }
#pragma unroll
  for (int i = 0; i < int{kCount}; ++i) {
    if (i >= begin && i < end) {
      to[i] = run[i];
    }
  }
}

/// Rounds the values to T, and writes those from `begin` up to `end`.
template <class T, class A, size_t kCount>
__device__ __forceinline__ void storeElements(T* to, const std::array<A, kCount>& values, int begin,
                                              int end) {
  std::array<T, kCount> run;
#pragma unroll
  for (int i = 0; i < int{kCount}; ++i) {
    run[i] = rounded<T>(values[i]);
  }
  storeRun(to, run, begin, end);
}

/// This form writes to a floating tensor of any dtype, from its element `first` on.
template <class A, size_t kCount>
__device__ __forceinline__ void storeElements(std::byte* tensor, DType dtype, int64_t first,
                                              const std::array<A, kCount>& values, int begin,
                                              int end) {
  visitFloating(dtype, [&]<class T>(T /*type*/) {
    storeElements(reinterpret_cast<T*>(tensor) + first, values, begin, end);
  });
}

template <int kCount, class T>
__device__ __forceinline__ std::array<T, kCount> filledWith(T value) {
  std::array<T, kCount> run;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    run[i] = value;
  }
  return run;
}

/// Returns `left`, clamped to the range from 0 to `kCount`.
template <int kCount>
__device__ __forceinline__ int upTo(int64_t left) {
  return static_cast<int>(std::max<int64_t>(std::min<int64_t>(left, kCount), 0));
}

}  // namespace car
