// The forms in which a streamed frame travels: as codes, or as it is. Whole warps make all calls.
#pragma once

#include "algorithms/carriers.cuh"

namespace car {

template <class Block>
class Coded {
  using Frames = CodedFrames<Block, kMaxThreads / kWarp>;

 public:
  static constexpr int kElements = kFrameElements;
  static constexpr int kVectors = Frames::kVectors;
  static constexpr size_t kLeastElementBytes = sizeof(Float16);
  static constexpr size_t kSharedBytes = kVectorBytes * kVectors * (kMaxThreads / kWarp);
  using Fragment = typename Frames::Fragment;
  using Carrier = CarriedAsItIs<kVectors>;

  template <class Span = LocalSpan>
  __device__ static Fragment send(const Span& input, const Reduction& reduction, uint32_t frame) {
    return Frames::encode(input, reduction.dtype, frame);
  }

  template <class Span = LocalSpan>
  __device__ static void deliver(const Fragment& fragment, const Span& output,
                                 const Reduction& reduction, uint32_t frame) {
    Frames::decode(fragment, output, reduction.dtype, reduction.bias, frame);
  }

  __device__ void combine(const Fragment& fragment, const Reduction& /*reduction*/,
                          bool /*first*/) {
    sum_.plus(fragment);
  }

  __device__ Fragment finish(const Reduction& reduction, int sources, uint32_t /*frame*/) {
    return sum_.finish(reduction.op, sources);
  }

  /// Stores a sum of float32 that travels no further. It is called in place of `finish`.
  __device__ void storeFloats(const LocalSpan& frame) const { sum_.store(frame); }

 private:
  typename Frames::template Sum<float> sum_;
};

template <class T>
class Plain {
  static constexpr int kEach = 4;

 public:
  static constexpr int kVectors = kEach * kWarp;
  static constexpr int kElements = kVectors * Partial<T>::kLanes;
  static constexpr size_t kLeastElementBytes = sizeof(T);
  static constexpr size_t kSharedBytes = 0;
  using Fragment = std::array<Vector, kEach>;
  using Carrier = CarriedAsItIs<kVectors>;

  template <class Span = LocalSpan>
  __device__ static Fragment send(const Span& input, const Reduction& /*reduction*/,
                                  uint32_t frame) {
    return input.template loadRun<kEach>((frame * kVectors) + laneInWarp(), kWarp);
  }

  template <class Span = LocalSpan>
  __device__ static void deliver(const Fragment& fragment, const Span& output,
                                 const Reduction& /*reduction*/, uint32_t frame) {
    forEachVector<kVectors>([&](int k, uint32_t inFrame, bool /*exists*/) {
      if (const uint32_t i = (frame * kVectors) + inFrame; i < output.vectors()) {
        output.store(i, fragment[k]);
      }
    });
  }

  __device__ void combine(const Fragment& fragment, const Reduction& reduction, bool first) {
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (first) {
        partials_[k] = Partial<T>(fragment[k]);
      } else {
        partials_[k].combine(fragment[k], reduction.op);
      }
    }
  }

  __device__ Fragment finish(const Reduction& reduction, int sources, uint32_t frame) {
    Fragment fragment;
    forEachVector<kVectors>([&](int k, uint32_t inFrame, bool /*exists*/) {
      fragment[k] = partials_[k].finish(reduction, sources, (frame * kVectors) + inFrame);
    });
    return fragment;
  }

  __device__ void storeFloats(const LocalSpan& frame) {
    const Reduction sum{DType::kFloat32, ReduceOp::kSum, {}};
    deliver(finish(sum, 1, 0), frame, sum, 0);
  }

 private:
  std::array<Partial<T>, kEach> partials_{};
};

struct Lossless : Plain<BFloat16> {
  using Carrier = CarriedLossless;
};

/// Calls `visitor(std::type_identity<Wire>{})` with the wire of a codec, or with Plain<T> for none.
template <class T, class Visitor>
decltype(auto) visitWire(Codec codec, const Visitor& visitor) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (codec == Codec::kLossless) {
      return visitor(std::type_identity<Lossless>{});
    }
  }
  if (unlessLossless(codec) == Codec::kNone) {
    return visitor(std::type_identity<Plain<T>>{});
  }
  return visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    return visitor(std::type_identity<Coded<Block>>{});
  });
}

/// Sums one frame of each of `ranks` ranks, in rank order. `placeOf(rank)` says where that is.
template <class Wire, class PlaceOf>
__device__ __forceinline__ Wire sumFrames(typename Wire::Carrier& carrier, int ranks,
                                          const Reduction& reduction, const PlaceOf& placeOf) {
  Wire wire;
  for (int rank = 0; rank < ranks; rank += 2) {
    const bool pair = rank + 1 < ranks;
    const auto first = carrier.fetch(true, placeOf(rank));
    const auto second = carrier.fetch(pair, placeOf(rank + 1));
    wire.combine(carrier.unpack(first), reduction, rank == 0);
    if (pair) {
      wire.combine(carrier.unpack(second), reduction, false);
    }
  }
  return wire;
}

}  // namespace car
