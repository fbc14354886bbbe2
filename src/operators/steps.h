// The steps from which an operator's staged form is made, on buffers that are dense and aligned.
// The same code runs them over shared memory, over the GPUs' heaps and over NCCL.
#pragma once

#include <vector>

#include "compute/row_compute.h"
#include "exchange/exchange.h"
#include "plan/planner.h"

namespace car {

/// The reduction of the pieces that the ranks have sent to this one, each with `count` elements.
struct PieceReduction {
  std::byte* to;
  int64_t count;
  Reduction reduction;
  /// With a codec the pieces are codes. If it `keepsCodes`, so is the result. Otherwise the result
  /// is their plain sum, in a dtype of 32 or 64 bits.
  Codec codec = Codec::kNone;
  bool keepsCodes = false;
};

struct Steps {
  /// `parts[r]` is this rank's place for rank r's part. Its own is filled, and the others' will be.
  void allGather(std::span<const Piece> parts) const;

  /// This form gathers parts of one size that follow each other in `all`.
  void allGather(void* all, size_t bytesEach) const;

  /// Sends `outgoing[r]` to rank r, in one exchange, and reduces the pieces that come here.
  void reduceScatter(std::span<const Piece> outgoing, const PieceReduction& result,
                     ReadInPlace inPlace = ReadInPlace::kNo) const;

  /// Reduces pieces in rank order.
  void reduce(std::span<const Piece> pieces, const PieceReduction& result) const;

  /// Returns parts of these sizes, one after the other.
  static std::vector<Piece> consecutive(std::byte* data, std::span<const size_t> sizes);

  int rank;
  const Topology& topology;
  Exchange& exchange;
  Compute& compute;
  RowCompute& rows;
  const MemoryAccess& memory;
  Scratch scratch;
  int worldSize = topology.worldSize;
};

}  // namespace car
