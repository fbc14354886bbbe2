// A reduction's arithmetic on the 16 bytes that one thread handles at a time.
#pragma once

#include "compute/compute.h"
#include "compute/packed.cuh"
#include "device/vector.cuh"

namespace car {

/// The running result of one vector.
template <class T>
class Partial {
 public:
  static constexpr int kLanes = kVectorBytes / sizeof(T);

  Partial() = default;

  __device__ explicit Partial(const std::array<float, kLanes>& decoded) {
    forEachLane([&](int lane) { lanes_[lane] = decoded[lane]; });
  }

  __device__ explicit Partial(Vector first) : lanes_(widened(std::bit_cast<Elements>(first))) {}

  __device__ void plus(Vector next) {
    const auto elements = widened(std::bit_cast<Elements>(next));
    forEachLane([&](int lane) { lanes_[lane] = add(lanes_[lane], elements[lane]); });
  }

  __device__ void keepExtreme(Vector next, bool largest) {
    const auto elements = widened(std::bit_cast<Elements>(next));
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
    return std::bit_cast<Vector>(narrowed<T>(lanes_));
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

/// Returns the vector whose addition changes no bit: -0, or 0 for integers.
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

}  // namespace car
