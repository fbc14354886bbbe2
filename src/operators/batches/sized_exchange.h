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

  /// NCCL could only carry the data, so by default the kernels over the heaps take every size.
  CallPlan plan(const Topology& topology) {
    const size_t bytes = spec_.whole * elementBytes(spec_.dtype);
    const MoveSchedule chosen = schedule(topology, spec_, fusedRoute(topology, bytes));
    method_ = chosen.method;
    return {signature_, chosen.route, bytes};
  }

  const MoveSpec& spec() const { return spec_; }
  MoveMethod method() const { return method_; }

  /// A failure poisons `output`, which has the parts that are received.
  Rearrangement between(std::vector<Layout> sent, std::vector<Layout> received,
                        const Layout& output) const {
    return {std::move(sent), std::move(received), output, spec_, signature_, method_};
  }

  /// Returns a further exchange of the same call, which gathers `words` words from each rank.
  Rearrangement gathering(std::byte* own, std::byte* all, int64_t words, int64_t ranks) const {
    std::vector<Layout> received;
    received.reserve(ranks);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      received.push_back(flatLayout(all + (rank * words * sizeof(int64_t)), DType::kInt64, words));
    }
    return {{flatLayout(own, DType::kInt64, words)},
            std::move(received),
            flatLayout(all, DType::kInt64, ranks * words),
            {.kind = Operator::kAllGather,
             .dtype = DType::kInt64,
             .whole = ranks * words,
             .longest = words},
            signature_,
            method_};
  }

 private:
  Signature signature_;
  MoveSpec spec_;
  MoveMethod method_{};
};

}  // namespace car
