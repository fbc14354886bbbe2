// Small arithmetic for host and device.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define CAR_INLINE __host__ __device__ __forceinline__
#else
#define CAR_INLINE inline __attribute__((always_inline))
#endif

/// Keeps a loop's arrays in a GPU's registers. On the host, the loop is left to the vectorizer.
#ifdef __CUDA_ARCH__
#define CAR_UNROLL _Pragma("unroll")
#else
#define CAR_UNROLL
#endif

namespace car {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

/// The width of a kernel's accesses, and so the alignment that its buffers have.
inline constexpr size_t kVectorBytes = 16;

template <class T>
CAR_INLINE constexpr T divideUp(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
CAR_INLINE constexpr T roundUp(T value, T multiple) {
  return divideUp(value, multiple) * multiple;
}

/// Counts the numbers below `count` that pass `test`, by binary search. Those must come first.
template <class Index, class Test>
CAR_INLINE Index countWhile(Index count, const Test& test) {
  Index passed = 0;
  while (passed < count) {
    const Index middle = passed + ((count - passed) / 2);
    const bool passes = test(middle);
    passed = passes ? middle + 1 : passed;
    count = passes ? count : middle;
  }
  return passed;
}

}  // namespace car
