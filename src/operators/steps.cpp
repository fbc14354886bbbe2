#include "operators/steps.h"

#include <algorithm>

namespace car {

std::vector<Piece> Steps::consecutive(std::byte* data, std::span<const size_t> sizes) {
  std::vector<Piece> parts;
  for (const size_t bytes : sizes) {
    parts.push_back({data, bytes});
    data += bytes;
  }
  return parts;
}

void Steps::allGather(std::span<const Piece> parts) const {
  const size_t limit = exchange.maxPieceBytes();
  const size_t longest = std::ranges::max(parts, {}, &Piece::bytes).bytes;
  std::vector<Piece> outgoing(worldSize);
  std::vector<Piece> incoming(worldSize);
  for (size_t done = 0; done == 0 || done < longest; done += limit) {
    std::ranges::transform(parts, incoming.begin(), [&](const Piece& part) {
      const size_t begin = std::min(done, part.bytes);
      return Piece{part.data + begin, std::min(limit, part.bytes - begin)};
    });
    std::ranges::fill(outgoing, incoming[rank]);
    exchange.allGather(outgoing, incoming);
  }
}

void Steps::allGather(void* all, size_t bytesEach) const {
  allGather(consecutive(static_cast<std::byte*>(all), std::vector(worldSize, bytesEach)));
}

void Steps::reduceScatter(std::span<const Piece> outgoing, const PieceReduction& result,
                          ReadInPlace inPlace) const {
  std::vector<Piece> incoming(worldSize, {nullptr, outgoing[rank].bytes});
  exchange.allToAll(outgoing, incoming, inPlace);
  reduce(incoming, result);
}

void Steps::reduce(std::span<const Piece> pieces, const PieceReduction& result) const {
  const auto& [to, count, reduction, codec, keepsCodes] = result;
  if (count == 0) {
    return;
  }
  std::vector<const std::byte*> sources(pieces.size());
  std::ranges::transform(pieces, sources.begin(), &Piece::data);
  if (codec == Codec::kNone) {
    compute.reduce(sources, to, count, reduction);
  } else if (keepsCodes) {
    compute.reduceCodes(codec, sources, to, count, reduction);
  } else {
    // The sum so far serves as the next piece's bias.
    for (Bias earlier; const std::byte* source : sources) {
      compute.decode(codec, reduction.dtype, source, to, count, earlier);
      earlier = {to, static_cast<uint32_t>(count), 0};
    }
  }
}

}  // namespace car
