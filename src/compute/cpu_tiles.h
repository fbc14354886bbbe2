// The loops over a tile that the CPU's local steps share, compiled once for each vector level.
#pragma once

#include <algorithm>
#include <array>
#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "compute/cpu_compute.h"
#include "format/element.h"

namespace car {

/// A tile's accumulators stay in the first-level cache while the sources stream past.
inline constexpr int64_t kTile = 1024;

template <class A>
struct alignas(64) Tile : std::array<A, kTile> {};

/// Rounds to nearest and keeps subnormals for a scope, whatever the caller has set.
class StandardArithmetic {
 public:
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;

#ifdef __x86_64__
  StandardArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~StandardArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  StandardArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

// Each of these wrappers has all of `body` inlined. None may be inlined itself, or its arithmetic
// could move out of the StandardArithmetic scope.
template <class Body>
[[gnu::noinline, gnu::flatten]] void withBaseline(const Body& body) {
  body();
}

#ifdef __x86_64__
template <class Body>
[[gnu::noinline, gnu::flatten, gnu::target("avx2,fma")]] void withAvx2(const Body& body) {
  body();
}

template <class Body>
[[gnu::noinline, gnu::flatten, gnu::target("avx512f,avx512bw,avx512vl,fma")]] void withAvx512(
    const Body& body) {
  body();
}
#endif

template <class Body>
void vectorized([[maybe_unused]] VectorLevel level, const Body& body) {
  const StandardArithmetic arithmetic;
#ifdef __x86_64__
  if (level == VectorLevel::kAvx512) {
    return withAvx512(body);
  }
  if (level == VectorLevel::kAvx2) {
    return withAvx2(body);
  }
#endif
  return withBaseline(body);
}

template <class T>
CAR_INLINE void addTo(Accumulator<T>* __restrict tile, const T* source, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    tile[i] = add(tile[i], widen(source[i]));
  }
}

/// Adds the bias to a tile, rounds it, and writes it to `output` from element `begin` on.
template <class T>
CAR_INLINE void finishTile(Tile<Accumulator<T>>& tile, int64_t begin, int64_t size,
                           const Bias& bias, std::byte* output) {
  for (int64_t done = 0; bias.data != nullptr && done < size;) {
    const int64_t phase = (bias.phase + begin + done) % bias.period;
    const int64_t run = std::min(size - done, bias.period - phase);
    addTo(&tile[done], reinterpret_cast<const T*>(bias.data) + phase, run);
    done += run;
  }
  T* elements = reinterpret_cast<T*>(output) + begin;
  for (int64_t i = 0; i < size; ++i) {
    elements[i] = narrow<T>(tile[i]);
  }
}

}  // namespace car
