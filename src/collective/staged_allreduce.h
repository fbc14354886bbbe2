// The allreduce as local steps around exchanges. It runs over shared memory and over NCCL.
//
// One-shot: every rank sends its whole chunk to every other, and reduces all of them.
// Two-shot: rank r receives slice r from all, reduces it, and sends the result to all.
#pragma once

#include <vector>

#include "collective/chunks.h"
#include "exchange/exchange.h"

namespace car {

class StagedAllreduce {
 public:
  StagedAllreduce(int rank, int worldSize, Scratch scratch);

  void oneShot(const Allreduce& call, Exchange& exchange, Compute& compute);
  void twoShot(const Allreduce& call, Exchange& exchange, Compute& compute);

 private:
  void reduceIncoming(std::byte* output, size_t bytes, const Reduction& reduction,
                      Compute& compute);

  int rank_;
  size_t worldSize_;
  Scratch scratch_;
  // Members, so that a call allocates nothing.
  std::vector<Piece> outgoing_;
  std::vector<Piece> incoming_;
  std::vector<const std::byte*> sources_;
};

}  // namespace car
