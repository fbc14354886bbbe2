// Exchanges between some ranks of a group. The other ranks make equally many among themselves.
#pragma once

#include <vector>

#include "exchange/exchange.h"

namespace car {

class Subgroup final : public Exchange {
 public:
  /// `members` has the subgroup's ranks in `whole`, which takes pieces of any size and sends no
  /// empty one. `inbox` receives the pieces that have no place of their own, evenly spaced.
  Subgroup(Exchange& whole, int worldSize, std::span<const int> members, Piece inbox)
      : whole_(whole),
        members_(members),
        inbox_(inbox),
        outgoing_(worldSize),
        incoming_(worldSize) {}

  size_t maxPieceBytes() const override {
    return pieceBytesIn(inbox_, static_cast<int>(members_.size()));
  }

  void allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                ReadInPlace inPlace) override {
    for (size_t i = 0; i < members_.size(); ++i) {
      if (incoming[i].data == nullptr) {
        incoming[i].data = inbox_.data + (i * maxPieceBytes());
      }
      outgoing_[members_[i]] = outgoing[i];
      incoming_[members_[i]] = incoming[i];
    }
    whole_.allToAll(outgoing_, incoming_, inPlace);
  }

 private:
  Exchange& whole_;
  std::span<const int> members_;
  Piece inbox_;
  std::vector<Piece> outgoing_;
  std::vector<Piece> incoming_;
};

}  // namespace car
