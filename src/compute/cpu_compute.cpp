#include "compute/cpu_compute.h"

#include <algorithm>
#include <array>
#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "format/element.h"

namespace car {
namespace {

// A tile's accumulators stay in the first-level cache while the sources stream past.
constexpr int64_t kTile = 1024;

// Rounds to nearest and keeps subnormals for a scope, whatever the caller has set.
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

struct Job {
  std::span<const std::byte* const> sources;
  std::byte* output;
  int64_t count;
  Reduction reduction;
};

template <class T>
CAR_INLINE void combine(Accumulator<T>* __restrict tile, const T* source, int64_t size,
                        ReduceOp op) {
  if (op == ReduceOp::kMax || op == ReduceOp::kMin) {
    for (int64_t i = 0; i < size; ++i) {
      tile[i] = extremum(tile[i], widen(source[i]), op == ReduceOp::kMax);
    }
  } else {
    for (int64_t i = 0; i < size; ++i) {
      tile[i] = add(tile[i], widen(source[i]));
    }
  }
}

template <class T>
CAR_INLINE void reduceTiles(const Job& job) {
  const auto [dtype, op, bias] = job.reduction;
  alignas(64) std::array<Accumulator<T>, kTile> tile;
  for (int64_t begin = 0; begin < job.count; begin += kTile) {
    const int64_t size = std::min(kTile, job.count - begin);
    const T* first = reinterpret_cast<const T*>(job.sources[0]) + begin;
    for (int64_t i = 0; i < size; ++i) {
      tile[i] = widen(first[i]);
    }
    for (const std::byte* source : job.sources.subspan(1)) {
      combine(tile.data(), reinterpret_cast<const T*>(source) + begin, size, op);
    }
    for (int64_t i = 0; op == ReduceOp::kAvg && i < size; ++i) {
      tile[i] = average(tile[i], static_cast<int>(job.sources.size()));
    }
    for (int64_t done = 0; bias.data != nullptr && done < size;) {
      const int64_t phase = (bias.phase + begin + done) % bias.period;
      const int64_t run = std::min(size - done, bias.period - phase);
      combine(&tile[done], reinterpret_cast<const T*>(bias.data) + phase, run, ReduceOp::kSum);
      done += run;
    }
    T* output = reinterpret_cast<T*>(job.output) + begin;
    for (int64_t i = 0; i < size; ++i) {
      output[i] = narrow<T>(tile[i]);
    }
  }
}

// The compiler vectorizes the same loops once for each level. None of these may be inlined, or its
// arithmetic could move out of the StandardArithmetic scope.
template <class T>
[[gnu::noinline]] void reduceBaseline(const Job& job) {
  reduceTiles<T>(job);
}

#ifdef __x86_64__
template <class T>
[[gnu::noinline, gnu::target("avx2")]] void reduceAvx2(const Job& job) {
  reduceTiles<T>(job);
}

template <class T>
[[gnu::noinline, gnu::target("avx512f,avx512bw,avx512vl")]] void reduceAvx512(const Job& job) {
  reduceTiles<T>(job);
}
#endif

// Calls `copy(offset in the tensor, index in the chunk)`, along the innermost dimension.
template <class Copy>
void forEachElement(const Layout& layout, int64_t begin, int64_t count, const Copy& copy) {
  const int64_t stride = layout.strides[0];
  for (int64_t done = 0; done < count;) {
    const int64_t run =
        std::min(count - done, layout.sizes[0] - ((begin + done) % layout.sizes[0]));
    const int64_t row = layout.offsetOf(begin + done);
    for (int64_t i = 0; i < run; ++i) {
      copy(row + (i * stride), done + i);
    }
    done += run;
  }
}

}  // namespace

VectorLevel bestVectorLevel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return VectorLevel::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) {
    return VectorLevel::kAvx2;
  }
#endif
  return VectorLevel::kBaseline;
}

void CpuCompute::pack(const Layout& from, int64_t begin, int64_t count, std::byte* to) {
  visitBits(from.dtype, [&]<class Bits>(Bits /*type*/) {
    auto* packed = reinterpret_cast<Bits*>(to);
    forEachElement(from, begin, count,
                   [&](int64_t offset, int64_t i) { packed[i] = from.read<Bits>(offset); });
  });
}

void CpuCompute::unpack(const std::byte* from, const Layout& to, int64_t begin, int64_t count) {
  visitBits(to.dtype, [&]<class Bits>(Bits /*type*/) {
    const auto* packed = reinterpret_cast<const Bits*>(from);
    forEachElement(to, begin, count,
                   [&](int64_t offset, int64_t i) { to.write(offset, packed[i]); });
  });
}

void CpuCompute::reduce(std::span<const std::byte* const> sources, std::byte* output, int64_t count,
                        const Reduction& reduction) {
  const Job job{sources, output, count, reduction};
  const StandardArithmetic arithmetic;
  visit(reduction.dtype, [&]<class T>(T /*type*/) {
#ifdef __x86_64__
    if (level_ == VectorLevel::kAvx512) {
      return reduceAvx512<T>(job);
    }
    if (level_ == VectorLevel::kAvx2) {
      return reduceAvx2<T>(job);
    }
#endif
    return reduceBaseline<T>(job);
  });
}

}  // namespace car
