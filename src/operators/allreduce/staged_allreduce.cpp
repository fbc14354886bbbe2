// The allreduce as local steps around exchanges.
//
// In one-shot, every rank sends its whole chunk to every other, and reduces all of them.
// In two-shot, rank r receives slice r from all, reduces it, and sends the result to all.
// With a codec, a chunk is encoded before either, which then works on codes, and is decoded after.

#include "format/codec.h"
#include "operators/allreduce/chunks.h"

namespace car {
namespace {

// Codes are cut at multiples of this many blocks, which are whole vectors in every codec.
constexpr size_t kBlocksInCut = kVectorBytes / kCodeAlignment;

// A chunk's elements, or with a codec their codes. `input` may be `output`.
struct Payload {
  PieceReduction into(Piece result) const {
    if (codec != Codec::kNone) {
      const auto blocks = static_cast<int64_t>(result.bytes / blockBytes(codec));
      return {result.data, blocks * kBlockElements, reduction, codec, true};
    }
    const size_t width = elementBytes(reduction.dtype);
    Reduction shifted = reduction;
    shifted.bias.phase += (result.data - output) / width;
    return {result.data, static_cast<int64_t>(result.bytes / width), shifted};
  }

  std::byte* input;
  std::byte* output;
  size_t bytes;
  Codec codec;
  Reduction reduction;
};

void oneShot(const Steps& steps, const Payload& payload) {
  std::vector<Piece> incoming(steps.worldSize, {nullptr, payload.bytes});
  steps.exchange.allGather(std::vector<Piece>(steps.worldSize, {payload.input, payload.bytes}),
                           incoming);
  steps.reduce(incoming, payload.into({payload.output, payload.bytes}));
}

void twoShot(const Steps& steps, const Payload& payload, size_t cutBytes) {
  const size_t sliceBytes = roundUp(divideUp<size_t>(payload.bytes, steps.worldSize), cutBytes);
  const auto slicesOf = [&](std::byte* whole) {
    std::vector<Piece> slices(steps.worldSize);
    for (size_t begin = 0; Piece& slice : slices) {
      slice = {whole + begin, std::min(sliceBytes, payload.bytes - begin)};
      begin += slice.bytes;
    }
    return slices;
  };
  std::vector<Piece> results = slicesOf(payload.output);
  const Piece own = results[steps.rank];
  steps.reduceScatter(slicesOf(payload.input), payload.into(own), ReadInPlace::kUntilNextExchange);
  steps.exchange.allGather(std::vector(steps.worldSize, own), results);
}

}  // namespace

void allreduceInSteps(const Steps& steps, const Allreduce& call, Method method) {
  const Codec codec = call.spec.codec;
  const DType dtype = call.spec.dtype;
  const bool coded = codec != Codec::kNone;
  const size_t width = elementBytes(dtype);
  // These are the distances between two places for a cut, on the wire and in the tensor.
  const size_t onWire = coded ? kBlocksInCut * blockBytes(codec) : kPieceAlignment;
  const size_t inTensor = coded ? kBlocksInCut * kBlockElements * width : kPieceAlignment;
  const bool sliced = method == Method::kStagedTwoShot;
  const size_t maxBytes =
      steps.exchange.maxPieceBytes() / onWire * inTensor * (sliced ? steps.worldSize : 1);
  const auto reduce = [&](const Payload& payload) {
    sliced ? twoShot(steps, payload, onWire) : oneShot(steps, payload);
  };
  forEachChunk(call, maxBytes, steps.compute, steps.scratch, [&](const Chunk& chunk) {
    if (coded) {
      std::byte* codes = steps.scratch.codes;
      steps.compute.encode(codec, dtype, chunk.input, codes, chunk.count);
      reduce({codes, codes, codeBytes(codec, chunk.count), codec, chunk.reduction});
      steps.compute.decode(codec, dtype, codes, chunk.output, chunk.count, chunk.reduction.bias);
    } else {
      reduce({chunk.input, chunk.output, chunk.count * width, codec, chunk.reduction});
    }
  });
}

void allreduceInSteps(const Steps& steps, std::byte* data, const AllreduceSpec& spec) {
  if (steps.worldSize > 1 || isCoded(spec)) {
    const Layout tensor = flatLayout(data, spec.dtype, spec.count);
    allreduceInSteps(steps, {tensor, tensor, std::nullopt, spec},
                     stagedMethod(steps.topology, spec));
  }
}

}  // namespace car
