// How a warp puts a frame into a heap, and takes it out again: as it is, or packed without loss.
// Taking it has two halves, so that other work can stand between the loads and their use.
#pragma once

#include "compute/frame.cuh"
#include "device/access.cuh"
#include "device/workspace.h"
#include "format/lossless.h"

namespace car {

/// The place of a frame of `kVectors` vectors. Frames start on cache lines.
template <int kVectors>
struct FramePlace {
  static constexpr uint32_t kStride = roundUp(kVectors, 8);

  /// `area` is the staging area or the result area.
  __device__ static FramePlace inHeap(std::byte* heap, size_t area, uint32_t frame) {
    const size_t offset = area + (frame * kStride * kVectorBytes);
    const size_t header = (offset - HeapMap::kStaging) / HeapMap::kBytesForHeader;
    return {reinterpret_cast<Vector*>(heap + offset),
            reinterpret_cast<uint8_t*>(heap + HeapMap::kLosslessHeaders + header)};
  }

  /// What a rank sends to itself crosses no link, and so is never packed.
  __device__ static FramePlace toSelf(const Group& group, uint32_t frame) {
    return {reinterpret_cast<Vector*>(group.toSelf) + (frame * kStride), nullptr};
  }

  Vector* vectors;
  uint8_t* headers;
};

template <int kVectors>
struct CarriedAsItIs {
  using Place = FramePlace<kVectors>;
  using Fragment = std::array<Vector, divideUp(kVectors, kWarp)>;

  __device__ static void store(Place to, const Fragment& fragment) {
    forEachVector<kVectors>([&](int k, uint32_t i, bool exists) {
      storeRelaxedIf(exists, to.vectors + i, fragment[k]);
    });
  }

  __device__ static Fragment fetch(bool wanted, Place from) {
    Fragment fragment;
    forEachVector<kVectors>([&](int k, uint32_t i, bool exists) {
      fragment[k] = loadRelaxedOr(wanted && exists, from.vectors + i, {});
    });
    return fragment;
  }

  __device__ static Fragment unpack(const Fragment& fetched) { return fetched; }
};

/// A thread's four vectors are one LosslessBlock. The last of them travels only if the block is
/// raw.
class CarriedLossless {
 public:
  static constexpr int kEach = sizeof(LosslessBlock::Words) / kVectorBytes;

  using Place = FramePlace<kEach * kWarp>;
  using Fragment = std::array<Vector, kEach>;

  struct Fetched {
    Fragment words;
    uint8_t header;
    /// This is where the last vector is, or null if that has been fetched too.
    const Vector* last;
    bool isPacked;
  };

  __device__ static void store(Place to, const Fragment& fragment) {
    LosslessBlock block{std::bit_cast<LosslessBlock::Words>(fragment), LosslessBlock::kRaw};
    if (to.headers != nullptr) {
      block = LosslessBlock::encode(block.words);
      storeRelaxed(to.headers + laneInWarp(), block.header);
    }
    const auto words = std::bit_cast<Fragment>(block.words);
    forEachVector<kEach * kWarp>([&](int k, uint32_t i, bool /*exists*/) {
      storeRelaxedIf(k < kLast || block.header == LosslessBlock::kRaw, to.vectors + i, words[k]);
    });
  }

  __device__ Fetched fetch(bool wanted, Place from) const {
    const bool isPacked = wanted && from.headers != nullptr;
    const bool isWhole = !isPacked || expectsRaw_;
    Fetched fetched{{},
                    isPacked ? loadRelaxed(from.headers + laneInWarp()) : LosslessBlock::kRaw,
                    isWhole ? nullptr : from.vectors + (kLast * kWarp) + laneInWarp(),
                    isPacked};
    forEachVector<kEach * kWarp>([&](int k, uint32_t i, bool /*exists*/) {
      fetched.words[k] = loadRelaxedOr(wanted && (k < kLast || isWhole), from.vectors + i, {});
    });
    return fetched;
  }

  __device__ Fragment unpack(Fetched fetched) {
    const bool isRaw = fetched.header == LosslessBlock::kRaw;
    fetched.words[kLast] =
        loadRelaxedOr(isRaw && fetched.last != nullptr, fetched.last, fetched.words[kLast]);
    if (fetched.isPacked) {
      expectsRaw_ = __popc(__ballot_sync(~0U, isRaw ? 1 : 0)) > kWarp / 2;
    }
    const LosslessBlock block{std::bit_cast<LosslessBlock::Words>(fetched.words), fetched.header};
    return std::bit_cast<Fragment>(block.decode());
  }

 private:
  static constexpr int kLast = kEach - 1;
  static_assert(LosslessBlock::kPackedWords * sizeof(uint32_t) == kLast * kVectorBytes &&
                sizeof(LosslessBlock::Words) == HeapMap::kBytesForHeader);

  /// After a frame that was mostly raw, the next is fetched whole, which spares it a second trip.
  bool expectsRaw_ = false;
};

}  // namespace car
