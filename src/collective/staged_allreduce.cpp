#include "collective/staged_allreduce.h"

namespace car {

StagedAllreduce::StagedAllreduce(int rank, int worldSize, Scratch scratch)
    : rank_(rank),
      worldSize_(worldSize),
      scratch_(scratch),
      outgoing_(worldSize),
      incoming_(worldSize),
      sources_(worldSize) {}

void StagedAllreduce::reduceIncoming(std::byte* output, size_t bytes, const Reduction& reduction,
                                     Compute& compute) {
  if (bytes > 0) {
    std::ranges::transform(incoming_, sources_.begin(), &Piece::data);
    compute.reduce(sources_, output, static_cast<int64_t>(bytes / elementBytes(reduction.dtype)),
                   reduction);
  }
}

void StagedAllreduce::oneShot(const Allreduce& call, Exchange& exchange, Compute& compute) {
  forEachChunk(call, exchange.maxPieceBytes(), compute, scratch_, [&](const Chunk& chunk) {
    const size_t bytes = chunk.count * elementBytes(call.spec.dtype);
    std::ranges::fill(outgoing_, Piece{chunk.input, bytes});
    std::ranges::fill(incoming_, Piece{nullptr, bytes});
    exchange.allToAll(outgoing_, incoming_, Lend::kNo);
    reduceIncoming(chunk.output, bytes, chunk.reduction, compute);
  });
}

void StagedAllreduce::twoShot(const Allreduce& call, Exchange& exchange, Compute& compute) {
  const size_t width = elementBytes(call.spec.dtype);
  const size_t maxBytes = exchange.maxPieceBytes() * worldSize_;
  forEachChunk(call, maxBytes, compute, scratch_, [&](const Chunk& chunk) {
    const size_t bytes = chunk.count * width;
    const size_t sliceBytes = roundUp(divideUp(bytes, worldSize_), kPieceAlignment);
    const auto slice = [&](std::byte* whole, size_t owner) {
      const size_t begin = std::min(owner * sliceBytes, bytes);
      return Piece{whole + begin, std::min(sliceBytes, bytes - begin)};
    };
    const Piece result = slice(chunk.output, rank_);

    for (size_t peer = 0; peer < worldSize_; ++peer) {
      outgoing_[peer] = slice(chunk.input, peer);
      incoming_[peer] = {nullptr, result.bytes};
    }
    exchange.allToAll(outgoing_, incoming_, Lend::kUntilNextExchange);

    Reduction reduction = chunk.reduction;
    reduction.bias.phase += (result.data - chunk.output) / width;
    reduceIncoming(result.data, result.bytes, reduction, compute);

    for (size_t peer = 0; peer < worldSize_; ++peer) {
      outgoing_[peer] = result;
      incoming_[peer] = slice(chunk.output, peer);
    }
    exchange.allToAll(outgoing_, incoming_, Lend::kNo);
  });
}

}  // namespace car
