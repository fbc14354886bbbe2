// The allreduce as local steps around exchanges. It runs over shared memory, heaps and NCCL.
//
// One-shot: every rank sends its whole chunk to every other, and reduces all of them.
// Two-shot: rank r receives slice r from all, reduces it, and sends the result to all.
// With a codec, a chunk is encoded before either, which then works on codes, and decoded after.
#pragma once

#include <vector>

#include "collective/chunks.h"
#include "exchange/exchange.h"
#include "plan/planner.h"

namespace car {

class StagedAllreduce {
 public:
  StagedAllreduce(int rank, int worldSize, Scratch scratch);

  /// `method` is one of the two staged ones.
  void run(const Allreduce& call, Method method, Exchange& exchange, Compute& compute);

 private:
  /// Elements, or with a codec their codes. `input` may be `output`.
  struct Payload {
    std::byte* input;
    std::byte* output;
    size_t bytes;
    Codec codec;
    Reduction reduction;
  };

  void oneShot(const Payload& payload, Exchange& exchange, Compute& compute);
  void twoShot(const Payload& payload, size_t cutBytes, Exchange& exchange, Compute& compute);
  void reduceIncoming(const Payload& payload, Piece result, Compute& compute);

  int rank_;
  size_t worldSize_;
  Scratch scratch_;
  // Members, so that a call allocates nothing.
  std::vector<Piece> outgoing_;
  std::vector<Piece> incoming_;
  std::vector<const std::byte*> sources_;
};

}  // namespace car
