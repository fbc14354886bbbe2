// The codecs, for both host and device. docs/codecs.md gives their layouts, which users may store.
//
// Each is a struct with the bytes of one encoded block, and three functions:
//   headerFor(reach)        chooses the scale;
//   encode(values, header)  makes the block;
//   decode<kCount>(first)   gives kCount values, a power of two, from a multiple of it on.
#pragma once

#include "format/codes.h"
#include "format/element.h"

namespace car {

template <int kCount = kBlockElements>
using Floats = std::array<float, kCount>;

/// Raises a scale to the smallest normal number, so that it has a finite reciprocal.
CAR_INLINE float atLeastNormal(float scale) {
  return std::max(scale, 0x1p-126F);
}

/// The header of a block that had an infinity or a NaN. Each codec reads it as a scale of NaN.
inline constexpr uint16_t kNotFinite = 0xffff;

/// How far a block's values reach above zero and below it, as the bits of two magnitudes. Such bits
/// are ordered as integers are, with infinity and NaN last.
struct Reach {
  Reach() = default;

  CAR_INLINE explicit Reach(const Floats<>& values) {
    constexpr uint32_t kSign = 0x80000000U;
    int32_t highest = 0;
    uint32_t lowest = kSign;
    CAR_UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
      highest = std::max(highest, std::bit_cast<int32_t>(values[i]));
      lowest = std::max(lowest, std::bit_cast<uint32_t>(values[i]));
    }
    above = highest;
    below = lowest - kSign;
  }

  CAR_INLINE bool isFinite() const { return std::max(above, below) < 0x7f800000U; }

  uint32_t above;
  uint32_t below;
};

/// A block's outermost level may lie beyond its values, and so overflow. This clamps decoded values
/// to the largest bfloat16, so that what was finite stays finite in bfloat16 and in float32.
template <class Values>
CAR_INLINE Values keptFinite(Values values, float scale) {
  constexpr float kLargest = 0x1.fep127F;
  if (scale > 0x1p119F) [[unlikely]] {
    CAR_UNROLL
    for (float& value : values) {
      value = std::min(std::max(value, -kLargest), kLargest);
    }
  }
  return values;
}

/// A plain cast to a 16-bit type.
template <class T>
struct alignas(kVectorBytes) CastBlock {
  CAR_INLINE static uint16_t headerFor(Reach /*reach*/) { return 0; }

  CAR_INLINE static CastBlock encode(const Floats<>& values, uint16_t /*header*/) {
    CastBlock block;
    CAR_UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
      block.elements[i] = narrow<T>(values[i]);
    }
    return block;
  }

  template <int kCount = kBlockElements>
  CAR_INLINE Floats<kCount> decode(unsigned first = 0) const {
    Floats<kCount> values;
    CAR_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = widen(elements[first + i]);
    }
    return values;
  }

  T elements[kBlockElements];
};

struct Float8Block {
  CAR_INLINE static uint16_t headerFor(Reach reach) {
    const auto largest = std::bit_cast<float>(std::max(reach.above, reach.below));
    const auto scale = narrow<BFloat16>(atLeastNormal(largest / kLargestFloat8));
    return reach.isFinite() ? scale.bits : kNotFinite;
  }

  CAR_INLINE static Float8Block encode(const Floats<>& values, uint16_t header) {
    const BFloat16 scale{header};
    if (header == kNotFinite) {
      return {scale, {}};
    }
    const float inverse = 1.0F / widen(scale);
    std::array<uint8_t, kBlockElements> bytes;
    CAR_UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
      bytes[i] = toFloat8(values[i] * inverse);
    }
    return {scale, Codes<8>::pack(bytes)};
  }

  template <int kCount = kBlockElements>
  CAR_INLINE Floats<kCount> decode(unsigned first = 0) const {
    const auto bytes = codes.unpack<kCount>(first);
    Floats<kCount> values;
    CAR_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = fromFloat8(bytes[i]) * widen(scale);
    }
    return keptFinite(values, widen(scale));
  }

  BFloat16 scale;
  Codes<8> codes;
};

/// A block of evenly spaced levels. Zero is always one: in a GPT-2 simulation, 4 bits without it
/// raised perplexity by 160% instead of 10%. Zero moves to where the block needs it, so an outlier
/// leaves no levels unused on its other side, and the small values beside it still round to zero.
template <int kBits>
struct IntegerBlock {
  /// Takes whichever of the two places for zero around the ideal one gives the smaller step.
  CAR_INLINE static uint16_t headerFor(Reach reach) {
    const auto above = std::bit_cast<float>(reach.isFinite() ? reach.above : 0);
    const auto below = std::bit_cast<float>(reach.isFinite() ? reach.below : 0);
    // The magnitudes are halved, so that their sum is finite.
    const float share = below * 0.5F / atLeastNormal((above * 0.5F) + (below * 0.5F));
    const int lower = std::min(static_cast<int>(share * (kPlaces - 1)), kPlaces - 2);
    const bool fits = share * roomAbove(lower + 1) <= (1.0F - share) * roomBelow(lower);
    const int place = fits ? lower : lower + 1;
    const float step = std::max(below / roomBelow(place), above / roomAbove(place));
    const uint32_t roundedUp =
        divideUp(std::bit_cast<uint32_t>(atLeastNormal(step)), 1U << kDroppedBits);
    return reach.isFinite() ? static_cast<uint16_t>((roundedUp * kPlaces) + place) : kNotFinite;
  }

  CAR_INLINE static IntegerBlock encode(const Floats<>& values, uint16_t header) {
    if (header == kNotFinite) {
      return {header, {}};
    }
    const float inverse = 1.0F / scaleOf(header);
    const float zero = kWhole + zeroAt(header % kPlaces);
    std::array<uint8_t, kBlockElements> bytes;
    CAR_UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
      bytes[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>((values[i] * inverse) + zero));
    }
    return {header, Codes<kBits>::pack(bytes)};
  }

  template <int kCount = kBlockElements>
  CAR_INLINE Floats<kCount> decode(unsigned first = 0) const {
    const auto bytes = codes.template unpack<kCount>(first);
    const float scale = scaleOf(header);
    const float zero = kWhole + zeroAt(header % kPlaces);
    Floats<kCount> values;
    CAR_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] =
          (std::bit_cast<float>(std::bit_cast<uint32_t>(float{kWhole}) | bytes[i]) - zero) * scale;
    }
    return keptFinite(values, scale);
  }

  /// The header holds the scale's exponent and top four fraction bits, then zero's place out of 16.
  uint16_t header;
  Codes<kBits> codes;

 private:
  static constexpr int kPlaces = 16;
  static constexpr unsigned kTop = (1U << kBits) - 1;
  static constexpr int kDroppedBits = 19;
  /// Adding this constant rounds a small number to a whole one, which is then the sum's low bits.
  static constexpr float kWhole = 0x1.8p23F;
  /// What lies less than half a step beyond the last level still rounds to it.
  static constexpr float kSlack = 31.0F / 64;

  CAR_INLINE static float zeroAt(int place) {
    const float exact = static_cast<float>(place) * (static_cast<float>(kTop) / (kPlaces - 1));
    return (exact + kWhole) - kWhole;
  }

  CAR_INLINE static float roomBelow(int place) { return zeroAt(place) + kSlack; }
  CAR_INLINE static float roomAbove(int place) { return kTop - zeroAt(place) + kSlack; }

  CAR_INLINE static float scaleOf(uint16_t header) {
    return std::bit_cast<float>(uint32_t{header} / kPlaces << kDroppedBits);
  }
};

static_assert(sizeof(CastBlock<Float16>) == 64 && sizeof(Float8Block) == 34 &&
              sizeof(IntegerBlock<8>) == 34 && sizeof(IntegerBlock<6>) == 26 &&
              sizeof(IntegerBlock<4>) == 18);

/// These are the codecs that have blocks. format/lossless.h has the other.
inline constexpr std::array kCodecs{Codec::kBFloat16, Codec::kFp8,  Codec::kInt8,
                                    Codec::kInt6,     Codec::kInt4, Codec::kFloat16};

static_assert(static_cast<size_t>(kCodecs.back()) == kCodecs.size(),
              "kCodecs must list every codec with blocks");

/// Returns the codec that decides a call's result.
constexpr Codec unlessLossless(Codec codec) {
  return codec == Codec::kLossless ? Codec::kNone : codec;
}

/// Calls `visitor(std::type_identity<Block>{})` with the struct of one of kCodecs.
template <class Visitor>
decltype(auto) visit(Codec codec, const Visitor& visitor) {
  switch (codec) {
    case Codec::kBFloat16:
      return visitor(std::type_identity<CastBlock<BFloat16>>{});
    case Codec::kFp8:
      return visitor(std::type_identity<Float8Block>{});
    case Codec::kInt8:
      return visitor(std::type_identity<IntegerBlock<8>>{});
    case Codec::kInt6:
      return visitor(std::type_identity<IntegerBlock<6>>{});
    case Codec::kInt4:
      return visitor(std::type_identity<IntegerBlock<4>>{});
    case Codec::kFloat16:
      return visitor(std::type_identity<CastBlock<Float16>>{});
    case Codec::kNone:
    case Codec::kLossless:
      break;
  }
  throw std::invalid_argument("codec must be one of 'bf16', 'fp8', 'int8', 'int6', 'int4', 'fp16'");
}

/// The size of every codec's block is a multiple of this.
inline constexpr size_t kCodeAlignment = 2;

inline size_t blockBytes(Codec codec) {
  return visit(codec, []<class Block>(std::type_identity<Block> /*type*/) {
    static_assert(sizeof(Block) % kCodeAlignment == 0);
    static_assert(sizeof(Block) <= kBlockElements * sizeof(Float16),
                  "codes must fit where a tensor does");
    return sizeof(Block);
  });
}

/// Returns the size of `count` encoded elements. The last block is padded with zeros.
inline size_t codeBytes(Codec codec, int64_t count) {
  return divideUp<size_t>(count, kBlockElements) * blockBytes(codec);
}

}  // namespace car
