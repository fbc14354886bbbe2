// Sends and receives between CPU ranks of one host, apart from the collectives.
//
// A rank has a channel to each rank: a ring of slots, and two counts. It fills a slot with a chunk
// and its call, and raises `posted`. The receiver compares the call, copies the chunk out, and
// raises `taken`, which frees the slot. Each then rings the other's bell, so that one wait serves a
// send and a receive. A send ends once all is taken, so that it too learns of a mismatch.
#pragma once

#include "compute/compute.h"
#include "exchange/message.h"
#include "exchange/shm_peers.h"

namespace car {

class ShmChannels {
 public:
  static size_t roomBytes(int worldSize);

  /// The channels start at `offset` in each rank's room.
  ShmChannels(ShmPeers& peers, size_t offset, Compute& compute);

  void transfer(const Messages& messages, uint64_t refusals);

  void setRefused(const RefusedMessages& refused) { refused_ = refused; }

 private:
  struct Channel;
  struct End;

  Signal& bellOf(int rank) const;
  Channel& channel(int from, int to) const;
  End open(const std::optional<Message>& message, uint64_t refusals);
  bool post(End& end);
  bool take(End& end);
  void ring(int rank) const;

  ShmPeers& peers_;
  size_t offset_;
  size_t slotBytes_;
  Compute& compute_;
  RefusedMessages refused_;
};

}  // namespace car
