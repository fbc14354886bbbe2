// An all-to-all in which every rank knows the size of every part, so that small ones are pushed.
#pragma once

#include "format/codec.h"
#include "operators/batches/placement.h"
#include "operators/redistribute/redistribute.h"

namespace car {

class SizedExchange {
 public:
  /// `countOf(from, to)` returns the elements of a part.
  template <class CountOf>
  SizedExchange(const DigestedSpec& call, DType dtype, int64_t ranks, const CountOf& countOf)
      : signature_(signatureOf(call)),
        spec_{Operator::kAllToAll, dtype, ReduceOp::kSum, unlessLossless(call.codec)} {
    for (int64_t to = 0; to < ranks; ++to) {
      int64_t whole = 0;
      for (int64_t from = 0; from < ranks; ++from) {
        spec_.longest = std::max(spec_.longest, countOf(from, to));
        whole += countOf(from, to);
      }
      spec_.whole = std::max(spec_.whole, whole);
    }
  }

  CallPlan plan(const Topology& topology) {
    const MoveSchedule chosen = schedule(topology, spec_);
    method_ = chosen.method;
    return {signature_, chosen.route, spec_.whole * elementBytes(spec_.dtype)};
  }

  /// A failure poisons `output`, which has the parts that are received.
  Rearrangement between(std::vector<Layout> sent, std::vector<Layout> received,
                        const Layout& output) const {
    return {std::move(sent), std::move(received), output, spec_, signature_, method_};
  }

 private:
  Signature signature_;
  MoveSpec spec_;
  MoveMethod method_{};
};

}  // namespace car
