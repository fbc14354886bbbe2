// One call's use of NCCL, on one stream.
#pragma once

#include <optional>

#include "device/workspace.h"
#include "exchange/exchange.h"
#include "link/watchdog.h"

namespace car {

class NcclExchange final : public Exchange {
 public:
  /// `inbox` receives the pieces that have no place of their own, evenly spaced.
  NcclExchange(NcclLink& link, Watchdog& watchdog, const Group& group, Piece inbox,
               MessagePeers involved, Stream stream, bool capturing)
      : link_(link),
        watchdog_(watchdog),
        group_(group),
        inbox_(inbox),
        involved_(involved),
        stream_(stream),
        capturing_(capturing) {}

  /// Opens the step, and compares the ranks' calls through the heaps. Without heaps, it gathers
  /// them in `calls`, which has room for all, or skips the comparison if `calls` is null.
  void enter(const Signature& signature, CallRecord* calls);

  /// An aborted NCCL kernel may pass garbage on. Ranks that share no memory cannot warn each other
  /// of that, so there all must confirm the call so far, or it fails.
  void confirm() override;

  /// Ends the step. It must follow every `enter`, whatever was thrown since.
  void leave();

  size_t maxPieceBytes() const override;
  void allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                ReadInPlace inPlace) override;
  void allGather(std::span<const Piece> outgoing, std::span<Piece> incoming) override;

  /// These are NCCL's own collectives, for any size. A reduce-scatter's count is the output's.
  void allreduce(const std::byte* input, std::byte* output, const AllreduceSpec& spec);
  void reduceScatter(const std::byte* input, std::byte* output, const AllreduceSpec& spec);
  void allGatherEvenly(Piece input, std::byte* output);
  void broadcast(const std::byte* input, Piece output, int root);

  /// Fails the step unless the ranks' terms add up to 0. `checksums` has room for all ranks.
  void compareSplits(IndexChecksum* checksums, uint64_t term);

  /// Sends to and receives from the involved ranks, outside a step. An empty piece does not travel.
  void sendAndReceive(Piece sent, Piece received);

  /// Queues a copy within this GPU.
  void copy(std::byte* to, Piece from) const;

 private:
  void enqueue(const NcclLink::Call& call);
  /// Returns the rank that is half the group away, if there is one that NCCL has yet to connect.
  std::optional<int> unmetOpposite() const;
  void greet(int opposite);
  void enqueuePair(Piece sent, int dst, Piece received, int src);
  void beginExchange();

  NcclLink& link_;
  Watchdog& watchdog_;
  const Group& group_;
  Piece inbox_;
  MessagePeers involved_;
  Stream stream_;
  bool capturing_;
  Signature signature_{};
  bool exchanged_ = false;
  uint32_t confirmations_ = 0;
};

}  // namespace car
