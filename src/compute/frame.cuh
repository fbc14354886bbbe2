// A codec's arithmetic on the 32 blocks that one warp handles at a time: a frame.
//
// A thread encodes or sums one block, but memory is fastest when neighbouring threads move
// neighbouring vectors. So codes change hands through shared memory, and whole warps must call.
#pragma once

#include "compute/launch.cuh"
#include "compute/vector.cuh"
#include "format/codec.h"

namespace car {

inline constexpr int kFrameElements = kWarp * kBlockElements;

/// Calls `body(k, index, whether it is below kVectors)` for this thread's vectors of a frame.
template <int kVectors, class Body>
__device__ __forceinline__ void forEachVector(const Body& body) {
#pragma unroll
  for (int k = 0; k < divideUp(kVectors, kWarp); ++k) {
    const uint32_t index = (k * kWarp) + laneInWarp();
    body(k, index, (k + 1) * kWarp <= kVectors || index < uint32_t{kVectors});
  }
}

/// Encodes, sums and decodes frames, in kernels whose thread blocks have up to `kWarps` warps.
template <class Block, int kWarps>
class CodedFrames {
 public:
  static constexpr int kVectors = kWarp * sizeof(Block) / kVectorBytes;
  static_assert(kWarp * sizeof(Block) % kVectorBytes == 0, "a frame's codes must be whole vectors");
  static_assert(std::is_same_v<decltype(Block{}.decode()), Floats<kBlockElements>>,
                "a thread takes one block");

  /// A thread's vectors of a frame's codes. Element k is the frame's vector `lane + 32 * k`.
  using Fragment = std::array<Vector, divideUp(kVectors, kWarp)>;

  /// A `Span` has the methods of a LocalSpan that are used here.
  template <class Span>
  __device__ static Fragment encode(const Span& input, DType dtype, uint32_t frame) {
    Floats<> values;
    visitFloating(dtype, [&]<class T>(T /*type*/) {
      constexpr int kLanes = Partial<T>::kLanes;
      constexpr int kInBlock = kBlockElements / kLanes;
      constexpr int kAtOnce = std::is_same_v<T, double> ? 4 : kInBlock;
#pragma unroll
      for (int done = 0; done < kInBlock; done += kAtOnce) {
        const uint32_t first = (((frame * kWarp) + laneInWarp()) * kInBlock) + done;
        const auto elements = std::bit_cast<std::array<T, kAtOnce * kLanes>>(
            input.template loadRun<kAtOnce>(first, 1));
#pragma unroll
        for (int i = 0; i < kAtOnce * kLanes; ++i) {
          values[(done * kLanes) + i] = static_cast<float>(widen(elements[i]));
        }
      }
    });
    return wrap(values);
  }

  /// Decodes a frame into `output`, and adds the bias before it rounds.
  template <class Span>
  __device__ static void decode(const Fragment& fragment, const Span& output, DType dtype,
                                const Bias& bias, uint32_t frame) {
    const Block* blocks = unwrap(fragment);
    visitFloating(dtype, [&]<class T>(T /*type*/) {
      constexpr int kLanes = Partial<T>::kLanes;
      constexpr uint32_t kInBlock = kBlockElements / kLanes;
#pragma unroll 4
      for (uint32_t k = 0; k < kInBlock; ++k) {
        const uint32_t inFrame = (k * kWarp) + laneInWarp();
        if (const uint32_t i = (frame * kWarp * kInBlock) + inFrame; i < output.vectors()) {
          Partial<T> partial(
              blocks[inFrame / kInBlock].template decode<kLanes>(inFrame % kInBlock * kLanes));
          output.store(i, partial.finish({dtype, ReduceOp::kSum, bias}, 1, i));
        }
      }
    });
  }

  /// The running sum of one frame of every rank, in `A`.
  template <class A>
  class Sum {
   public:
    __device__ Sum() {
      forEachElement([&](int i) { sums_[i] = A{-0.0}; });
    }

    __device__ void plus(const Fragment& fragment) {
      const Floats<> values = unwrap(fragment)[laneInWarp()].decode();
      forEachElement([&](int i) { sums_[i] += values[i]; });
    }

    __device__ Fragment finish(ReduceOp op, int sources) {
      if (op == ReduceOp::kAvg) {
        forEachElement([&](int i) { sums_[i] = average(sums_[i], sources); });
      }
      Floats<> values;
      forEachElement([&](int i) { values[i] = static_cast<float>(sums_[i]); });
      return wrap(values);
    }

    /// Stores the sums as they are, without encoding them, to a frame of `A`.
    __device__ void store(const LocalSpan& frame) const {
      constexpr int kInBlock = sizeof(sums_) / kVectorBytes;
      const auto vectors = std::bit_cast<std::array<Vector, kInBlock>>(sums_);
#pragma unroll
      for (int k = 0; k < kInBlock; ++k) {
        if (const uint32_t i = (laneInWarp() * kInBlock) + k; i < frame.vectors()) {
          frame.store(i, vectors[k]);
        }
      }
    }

   private:
    template <class Body>
    __device__ static void forEachElement(const Body& body) {
#pragma unroll
      for (int i = 0; i < kBlockElements; ++i) {
        body(i);
      }
    }

    std::array<A, kBlockElements> sums_;
  };

 private:
  __device__ static Vector* table() {
    __shared__ Vector tables[kWarps][kVectors];
    return tables[threadIdx.x / kWarp];
  }

  __device__ __forceinline__ static Fragment wrap(const Floats<>& values) {
    const Block block = Block::encode(values, Block::headerFor(Reach(values)));
    __syncwarp();
    reinterpret_cast<Block*>(table())[laneInWarp()] = block;
    __syncwarp();
    Fragment fragment{};
    forEachVector<kVectors>([&](int k, uint32_t i, bool exists) {
      if (exists) {
        fragment[k] = table()[i];
      }
    });
    return fragment;
  }

  // Returns the frame's blocks, which stay valid until this warp next uses the table.
  __device__ __forceinline__ static const Block* unwrap(const Fragment& fragment) {
    __syncwarp();
    forEachVector<kVectors>([&](int k, uint32_t i, bool exists) {
      if (exists) {
        table()[i] = fragment[k];
      }
    });
    __syncwarp();
    return reinterpret_cast<const Block*>(table());
  }
};

}  // namespace car
