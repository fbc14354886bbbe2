// Moves bytes between ranks, for the staged collectives.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace car {

/// Pieces are cut at multiples of this, which suits every dtype, vector and cache line.
inline constexpr size_t kPieceAlignment = 512;

struct Piece {
  std::byte* data = nullptr;
  size_t bytes = 0;
};

/// Returns the size of each rank's place in a buffer that the ranks share evenly.
inline size_t pieceBytesIn(Piece buffer, int worldSize) {
  return buffer.bytes / worldSize / kPieceAlignment * kPieceAlignment;
}

enum class ReadInPlace : bool {
  kNo,
  /// The caller leaves the piece for each peer as it is, until the next exchange has heard from
  /// that peer. So the peer may read it in place.
  kUntilNextExchange,
};

class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Returns the size limit of one piece, which is a multiple of kPieceAlignment.
  virtual size_t maxPieceBytes() const = 0;

  /// Collective. Sends `outgoing[r]` to rank r, and receives `incoming[r]` from it. An incoming
  /// piece without data is given the place where it can be read until the next exchange.
  virtual void allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                        ReadInPlace inPlace) = 0;

  /// Collective. Works like `allToAll`, where every rank sends the same piece to all.
  virtual void allGather(std::span<const Piece> outgoing, std::span<Piece> incoming) {
    allToAll(outgoing, incoming, ReadInPlace::kNo);
  }

  /// Collective. Makes sure that a failure is known before the host acts on what it has received.
  virtual void confirm() {}

  /// Returns the window, where local steps may put a piece for the peers to read in place. It is
  /// empty on all ranks if they cannot do that, and holds its content until the next exchange.
  virtual Piece window() const { return {}; }

  /// Collective. Calls `read` with each rank's window, for local steps that read those.
  virtual void readWindows(const std::function<void(std::span<const std::byte* const>)>& /*read*/) {
  }
};

/// The exchange of a group that has one rank.
class Loopback final : public Exchange {
 public:
  explicit Loopback(size_t maxPieceBytes) : maxPieceBytes_(maxPieceBytes) {}

  size_t maxPieceBytes() const override { return maxPieceBytes_; }

  void allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                ReadInPlace /*inPlace*/) override {
    incoming[0] = outgoing[0];
  }

 private:
  size_t maxPieceBytes_;
};

}  // namespace car
