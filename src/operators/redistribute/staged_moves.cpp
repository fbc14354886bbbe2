// In each round of the staged form, every part's next chunk is packed and encoded if need be,
// exchanged, and stored or reduced. Uneven all-to-alls use it only on the CPU or with one rank.

#include <algorithm>

#include "format/codec.h"
#include "format/text.h"
#include "operators/redistribute/redistribute.h"

namespace car {
namespace {

// Returns the count of the longest part. All ranks see all sizes, so all throw alike.
int64_t compareSizes(const Rearrangement& call, const Steps& steps) {
  struct Sizes {
    int64_t sent;
    int64_t received;
  };
  const size_t ranks = steps.worldSize;
  std::vector<Sizes> all(ranks * ranks);
  for (size_t peer = 0; peer < ranks; ++peer) {
    all[(steps.rank * ranks) + peer] = {call.sent[peer].count, call.received[peer].count};
  }
  steps.allGather(all.data(), ranks * sizeof(Sizes));
  for (size_t from = 0; from < ranks; ++from) {
    for (size_t to = 0; to < ranks; ++to) {
      const int64_t sent = all[(from * ranks) + to].sent;
      if (const int64_t expected = all[(to * ranks) + from].received; sent != expected) {
        throw Error(concat("ranks disagree on an alltoall's splits: rank ", from, " has ", sent,
                           " elements for rank ", to, ", which expects ", expected));
      }
    }
  }
  return std::ranges::max(all, {}, &Sizes::sent).sent;
}

// Cuts the parts down to their senders' counts, and returns the count of any rank's longest.
int64_t cutToCounts(Rearrangement& call, const Steps& steps) {
  const size_t ranks = steps.worldSize;
  std::vector<int64_t> all(ranks * ranks);
  std::copy_n(call.sentCounts, ranks, &all[steps.rank * ranks]);
  steps.allGather(all.data(), ranks * sizeof(int64_t));
  for (size_t peer = 0; peer < ranks; ++peer) {
    call.sent[peer].count = std::min(call.sent[peer].count, call.sentCounts[peer]);
    call.received[peer].count =
        std::min(call.received[peer].count, all[(peer * ranks) + steps.rank]);
  }
  return std::ranges::max(all);
}

// Each scratch buffer has a slot for each rank.
class StagedMove {
 public:
  StagedMove(const Rearrangement& call, const Steps& steps)
      : call_(call),
        steps_(steps),
        dtype_(call.received[0].dtype),
        coded_(call.spec.codec != Codec::kNone),
        slotBytes_(pieceBytesIn({nullptr, steps_.scratch.bytes}, steps.worldSize)),
        outgoing_(steps.worldSize) {
    const size_t widest = elementBytes(coded_ ? wide() : dtype_);
    const size_t most = std::min(slotBytes_, steps_.exchange.maxPieceBytes()) / widest;
    step_ = static_cast<int64_t>(most / kBlockElements * kBlockElements);
  }

  void run(int64_t longest) {
    for (begin_ = 0; begin_ == 0 || begin_ < longest; begin_ += step_) {
      prepareAll();
      call_.spec.reduces() ? reduce(call_.received[0]) : move();
    }
  }

 private:
  DType wide() const { return dtype_ == DType::kFloat64 ? dtype_ : DType::kFloat32; }

  int64_t countOf(const Layout& part) const {
    return std::clamp<int64_t>(part.count - begin_, 0, step_);
  }

  size_t bytesOf(const Layout& part) const {
    return coded_ ? codeBytes(call_.spec.codec, countOf(part))
                  : countOf(part) * elementBytes(dtype_);
  }

  // Returns this round's chunk of `part` if it can be used where it is, and otherwise null.
  std::byte* inPlace(const Layout& part) const {
    return countOf(part) > 0 && part.isFlat(steps_.compute.alignment())
               ? part.data + (begin_ * elementBytes(dtype_))
               : nullptr;
  }

  Piece prepare(const Layout& part, size_t slot) {
    const int64_t count = countOf(part);
    if (count == 0) {
      return {};
    }
    std::byte* elements = inPlace(part);
    if (elements == nullptr) {
      elements = steps_.scratch.data + (slot * slotBytes_);
      steps_.compute.pack(part, begin_, count, elements);
    }
    if (!coded_) {
      return {elements, bytesOf(part)};
    }
    std::byte* codes = steps_.scratch.codes + (slot * slotBytes_);
    steps_.compute.encode(call_.spec.codec, dtype_, elements, codes, count);
    return {codes, bytesOf(part)};
  }

  void prepareAll() {
    for (size_t rank = 0; rank < outgoing_.size(); ++rank) {
      outgoing_[rank] = rank < call_.sent.size() ? prepare(call_.sent[rank], rank) : outgoing_[0];
    }
  }

  void move() {
    std::vector<Piece> incoming;
    incoming.reserve(call_.received.size());
    for (const Layout& part : call_.received) {
      incoming.push_back({coded_ ? nullptr : inPlace(part), bytesOf(part)});
    }
    call_.sent.size() == 1 ? steps_.exchange.allGather(outgoing_, incoming)
                           : steps_.exchange.allToAll(outgoing_, incoming, ReadInPlace::kNo);
    for (size_t rank = 0; rank < incoming.size(); ++rank) {
      deliver(incoming[rank].data, call_.received[rank]);
    }
  }

  // `make(where)` writes this round's chunk of `part`, densely.
  template <class Make>
  void fill(const Layout& part, const Make& make) {
    auto* place = inPlace(part);
    make(place != nullptr ? place : steps_.scratch.data);
    if (place == nullptr && countOf(part) > 0) {
      steps_.compute.unpack(steps_.scratch.data, part, begin_, countOf(part));
    }
  }

  void deliver(const std::byte* piece, const Layout& part) {
    const int64_t count = countOf(part);
    if (count > 0 && coded_) {
      fill(part, [&](std::byte* to) {
        steps_.compute.decode(call_.spec.codec, dtype_, piece, to, count, {});
      });
    } else if (count > 0 && piece != inPlace(part)) {
      steps_.compute.unpack(piece, part, begin_, count);
    }
  }

  void reduce(const Layout& output) {
    const int64_t count = countOf(output);
    const ReduceOp op = call_.spec.op;
    const Codec codec = call_.spec.codec;
    fill(output, [&](std::byte* to) {
      if (!coded_ || count == 0 || (wide() == dtype_ && op == ReduceOp::kSum)) {
        steps_.reduceScatter(outgoing_, {to, count, {dtype_, op, {}}, codec});
        return;
      }
      steps_.reduceScatter(outgoing_,
                           {steps_.scratch.bias, count, {wide(), ReduceOp::kSum, {}}, codec});
      steps_.rows.sum({.from = {steps_.scratch.bias, wide(), count},
                       .to = {to, dtype_, count},
                       .rows = 1,
                       .divisor = op == ReduceOp::kAvg ? steps_.worldSize : 1});
    });
  }

  const Rearrangement& call_;
  const Steps& steps_;
  DType dtype_;
  bool coded_;
  size_t slotBytes_;
  /// A round takes this many elements of each part, which are whole blocks of any codec.
  int64_t step_;
  int64_t begin_ = 0;
  std::vector<Piece> outgoing_;
};

}  // namespace

void Rearrangement::runInSteps(const Steps& steps) const {
  if (sentCounts != nullptr && steps.topology.device == DeviceType::kCpu) {
    Rearrangement cut = *this;
    const int64_t longest = cutToCounts(cut, steps);
    StagedMove(cut, steps).run(longest);
    return;
  }
  const bool uneven = spec.kind == Operator::kUnevenAllToAll;
  StagedMove(*this, steps).run(uneven ? compareSizes(*this, steps) : spec.longest);
}

}  // namespace car
