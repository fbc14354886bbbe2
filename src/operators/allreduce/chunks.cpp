#include "operators/allreduce/chunks.h"

#include <array>

namespace car {
namespace {

Bias biasOf(const Layout& bias, int64_t begin, int64_t count, Compute& compute,
            const Scratch& scratch) {
  const size_t width = elementBytes(bias.dtype);
  const size_t alignment = compute.alignment();
  const int64_t phase = begin % bias.count;
  if (bias.isFlat(alignment)) {
    if (phase + count <= bias.count && phase * width % alignment == 0) {
      return {bias.data + (phase * width), static_cast<uint32_t>(count), 0};
    }
    if (bias.count * width <= scratch.bytes && bias.count * width % alignment == 0) {
      return {bias.data, static_cast<uint32_t>(bias.count), static_cast<uint32_t>(phase)};
    }
  }
  compute.pack(bias, begin, count, scratch.bias);
  return {scratch.bias, static_cast<uint32_t>(count), 0};
}

}  // namespace

Chunk openChunk(const Allreduce& call, int64_t begin, int64_t count, Compute& compute,
                const Scratch& scratch) {
  const size_t offset = begin * elementBytes(call.spec.dtype);
  const size_t alignment = compute.alignment();
  std::byte* output = call.output.isFlat(alignment) ? call.output.data + offset : scratch.data;
  Chunk chunk{output, output, count, {call.spec.dtype, call.spec.op, {}}};
  if (call.input.isFlat(alignment)) {
    chunk.input = call.input.data + offset;
  } else {
    compute.pack(call.input, begin, count, chunk.input);
  }
  if (call.bias && count > 0) {
    chunk.reduction.bias = biasOf(*call.bias, begin, count, compute, scratch);
  }
  return chunk;
}

void addBias(const Allreduce& call, Compute& compute, const Scratch& scratch) {
  if (call.bias && call.spec.count > 0) {
    const Allreduce alone{call.output, call.output, call.bias, call.spec};
    forEachChunk(alone, scratch.bytes, compute, scratch, [&](const Chunk& chunk) {
      compute.reduce(std::array<const std::byte*, 1>{chunk.input}, chunk.output, chunk.count,
                     chunk.reduction);
    });
  }
}

}  // namespace car
