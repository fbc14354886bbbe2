#include "operators/embedding/staged_lookups.h"

#include <algorithm>
#include <stdexcept>

#include "format/codec.h"
#include "format/text.h"
#include "operators/allreduce/allreduce.h"

namespace car {
namespace {

void checkTiling(const Tiling& tiling, int64_t rows, const std::string& table) {
  const auto refuse = [&](const auto&... problem) {
    throw std::invalid_argument(concat("the shards of ", table, " ", problem...,
                                       "; check each rank's row_offset and its shard's length"));
  };
  Extent last{0, 0, 0};
  for (const Extent& next : tiling) {
    if (next.begin > last.end) {
      refuse("leave a gap: no rank has rows ", last.end, " to ", next.begin - 1);
    }
    if (next.begin < last.end) {
      refuse("overlap: ranks ", last.rank, " and ", next.rank, " both have row ", next.begin);
    }
    last = next;
  }
  if (last.end < rows) {
    refuse("leave a gap: no rank has rows ", last.end, " to ", rows - 1);
  }
}

// Sums this rank's part of `sums` over the ranks, in place. Each part has `count` elements.
void scatterSums(const Steps& steps, const Sums& sums, int64_t count, Codec codec) {
  const bool coded = codec != Codec::kNone;
  const size_t width = elementBytes(sums.dtype);
  const Piece codes{steps.scratch.codes, steps.scratch.bytes};
  const size_t limit =
      std::min(steps.exchange.maxPieceBytes(), pieceBytesIn(codes, steps.worldSize));
  const auto step =
      static_cast<int64_t>(coded ? limit / blockBytes(codec) * kBlockElements : limit / width);
  std::vector<Piece> outgoing(steps.worldSize);
  for (int64_t done = 0; done < count && (coded || steps.worldSize > 1); done += step) {
    const int64_t size = std::min(step, count - done);
    const auto partFor = [&](int rank) {
      return sums.data + (((rank * sums.partStride) + done) * width);
    };
    for (int peer = 0; peer < steps.worldSize; ++peer) {
      outgoing[peer] = {partFor(peer), size * width};
      if (coded) {
        outgoing[peer] = {codes.data + (peer * limit), codeBytes(codec, size)};
        steps.compute.encode(codec, sums.dtype, partFor(peer), outgoing[peer].data, size);
      }
    }
    steps.reduceScatter(outgoing,
                        {partFor(steps.rank), size, {sums.dtype, ReduceOp::kSum, {}}, codec});
  }
}

}  // namespace

int64_t EmbeddingBags::width() const {
  int64_t sum = 0;
  for (const Table& table : tables) {
    sum += table.row.dim;
  }
  return sum;
}

DType EmbeddingBags::sumType() const {
  const auto isDouble = [](const Table& table) { return table.row.dtype == DType::kFloat64; };
  return std::ranges::any_of(tables, isDouble) ? DType::kFloat64 : DType::kFloat32;
}

void sumBags(const EmbeddingBags& call, Pooling& pooling, const Steps& steps) {
  if (call.output.count == 0) {
    return;
  }
  const int parts = call.scatter ? steps.worldSize : 1;
  const int own = call.scatter ? steps.rank : 0;
  Sums sums{call.output.data, call.sumType(), call.width(), call.bags.batch / parts,
            roundUp<int64_t>(call.output.count, kVectorBytes)};
  const size_t partBytes = sums.partStride * elementBytes(sums.dtype);
  Borrowed apart;
  if (parts > 1 || sums.dtype != call.output.dtype) {
    apart = steps.memory.borrow(parts * partBytes);
    sums.data = apart.get();
  }
  pooling.pool(sums);
  if (call.scatter) {
    scatterSums(steps, sums, call.output.count, call.codec);
  } else {
    allreduceInSteps(steps, sums.data,
                     {.count = call.output.count, .dtype = sums.dtype, .codec = call.codec});
  }
  if (apart || call.mode == BagMode::kMean) {
    pooling.finish(sums.data + (own * partBytes), own * sums.samplesInPart, sums.samplesInPart);
  }
}

std::vector<Tiling> checkedTilings(std::span<const Table> tables, std::span<const Extent> extents) {
  std::vector<Tiling> tilings(tables.size());
  for (size_t i = 0; i < extents.size(); ++i) {
    if (extents[i].begin < extents[i].end) {
      tilings[i % tables.size()].push_back(extents[i]);
    }
  }
  for (size_t i = 0; i < tables.size(); ++i) {
    std::ranges::sort(tilings[i], {},
                      [](const Extent& each) { return std::pair(each.begin, each.rank); });
    checkTiling(tilings[i], tables[i].rows,
                tables.size() == 1 ? "the table" : "table " + std::to_string(i));
  }
  return tilings;
}

}  // namespace car
