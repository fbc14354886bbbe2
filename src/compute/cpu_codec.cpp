// The CPU's local steps on codes.

#include "compute/cpu_tiles.h"
#include "format/codec.h"

namespace car {
namespace {

constexpr int kTileBlocks = kTile / kBlockElements;

// This takes three passes, so that the headers' divisions are vectorized too, across the blocks.
template <class Block>
void encodeTile(const Tile<float>& tile, int64_t size, Block* blocks) {
  const auto* values = reinterpret_cast<const Floats<>*>(tile.data());
  const auto count = divideUp<int64_t>(size, kBlockElements);
  std::array<Reach, kTileBlocks> reaches;
  std::array<uint16_t, kTileBlocks> headers;
  for (int64_t i = 0; i < count; ++i) {
    reaches[i] = Reach(values[i]);
  }
  for (int64_t i = 0; i < count; ++i) {
    headers[i] = Block::headerFor(reaches[i]);
  }
  for (int64_t i = 0; i < count; ++i) {
    blocks[i] = Block::encode(values[i], headers[i]);
  }
}

template <class Block>
void encodeTiles(DType dtype, const std::byte* input, Block* blocks, int64_t count) {
  Tile<float> tile;
  for (int64_t begin = 0; begin < count; begin += kTile, blocks += kTileBlocks) {
    const int64_t size = std::min(kTile, count - begin);
    visitFloating(dtype, [&]<class T>(T /*type*/) {
      const T* elements = reinterpret_cast<const T*>(input) + begin;
      for (int64_t i = 0; i < size; ++i) {
        tile[i] = static_cast<float>(widen(elements[i]));
      }
    });
    std::fill_n(tile.data() + size, roundUp<int64_t>(size, kBlockElements) - size, 0.0F);
    encodeTile(tile, size, blocks);
  }
}

template <class Block, class A>
void reduceTiles(std::span<const std::byte* const> sources, Block* blocks, int64_t count,
                 ReduceOp op) {
  Tile<A> sums;
  Tile<float> tile;
  for (int64_t begin = 0; begin < count; begin += kTile) {
    const auto size = roundUp<int64_t>(std::min(kTile, count - begin), kBlockElements);
    std::fill_n(sums.data(), size, A{-0.0});
    for (const std::byte* source : sources) {
      const Block* block = reinterpret_cast<const Block*>(source) + (begin / kBlockElements);
      for (int64_t i = 0; i < size; i += kBlockElements) {
        const Floats<> values = (block++)->decode();
        for (int k = 0; k < kBlockElements; ++k) {
          sums[i + k] += values[k];
        }
      }
    }
    for (int64_t i = 0; op == ReduceOp::kAvg && i < size; ++i) {
      sums[i] = average(sums[i], static_cast<int>(sources.size()));
    }
    for (int64_t i = 0; i < size; ++i) {
      tile[i] = static_cast<float>(sums[i]);
    }
    encodeTile(tile, size, blocks + (begin / kBlockElements));
  }
}

template <class Block, class T>
void decodeTiles(const Block* blocks, std::byte* output, int64_t count, Bias bias) {
  Tile<Accumulator<T>> tile;
  for (int64_t begin = 0; begin < count; begin += kTile) {
    const int64_t size = std::min(kTile, count - begin);
    for (int64_t i = 0; i < size; i += kBlockElements) {
      const Floats<> values = (blocks++)->decode();
      for (int k = 0; k < kBlockElements; ++k) {
        tile[i + k] = values[k];
      }
    }
    finishTile<T>(tile, begin, size, bias, output);
  }
}

}  // namespace

void CpuCompute::encode(Codec codec, DType dtype, const std::byte* input, std::byte* codes,
                        int64_t count) {
  visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    vectorized(level_, [&] { encodeTiles(dtype, input, reinterpret_cast<Block*>(codes), count); });
  });
}

void CpuCompute::reduceCodes(Codec codec, std::span<const std::byte* const> sources,
                             std::byte* codes, int64_t count, const Reduction& reduction) {
  visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    visitWide(reduction.dtype, [&]<class A>(A /*type*/) {
      vectorized(level_, [&] {
        reduceTiles<Block, A>(sources, reinterpret_cast<Block*>(codes), count, reduction.op);
      });
    });
  });
}

void CpuCompute::decode(Codec codec, DType dtype, const std::byte* codes, std::byte* output,
                        int64_t count, const Bias& bias) {
  visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    visitFloating(dtype, [&]<class T>(T /*type*/) {
      vectorized(level_, [&] {
        decodeTiles<Block, T>(reinterpret_cast<const Block*>(codes), output, count, bias);
      });
    });
  });
}

}  // namespace car
