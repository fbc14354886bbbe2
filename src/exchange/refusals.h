// Counts of refused sends and receives, which keep a message from pairing with the wrong one.
#pragma once

#include <optional>
#include <vector>

#include "format/layout.h"
#include "format/numeric.h"
#include "plan/signature.h"

namespace car {

/// The refused calls of one end of a channel, in a word that fits into an envelope.
struct ChannelRefusals {
  static constexpr int kBits = kCountBits / 2;
  static constexpr uint64_t kMask = (uint64_t{1} << kBits) - 1;

  /// Counts the calls that named the rank at the other end.
  CAR_INLINE uint64_t addressed() const { return word & kMask; }

  /// Counts the calls that named no valid peer. Each of them may have been meant for this channel.
  CAR_INLINE uint64_t unaddressed() const { return word >> kBits; }

  /// Whether both ends can have lost the same number of messages.
  CAR_INLINE bool canEqual(ChannelRefusals other) const {
    return addressed() <= other.addressed() + other.unaddressed() &&
           other.addressed() <= addressed() + unaddressed();
  }

  void count(bool isAddressed) {
    word = ((addressed() + (isAddressed ? 1 : 0)) & kMask) |
           (((unaddressed() + (isAddressed ? 0 : 1)) & kMask) << kBits);
  }

  uint64_t word = 0;
};

/// This rank's refused sends and receives, by peer. Both lists are empty until one is refused.
struct RefusedMessages {
  ChannelRefusals of(Operator kind, int peer) const {
    const std::vector<ChannelRefusals>& counts = kind == Operator::kSend ? sends : receives;
    return counts.empty() ? ChannelRefusals{} : counts[peer];
  }

  /// Counts a refused call of `rank`. One that names no other rank may have been meant for any.
  void count(std::optional<int> dst, std::optional<int> src, int rank, int worldSize) {
    for (const auto& [counts, peer] : {std::pair(&sends, dst), std::pair(&receives, src)}) {
      counts->resize(worldSize);
      for (int other = 0; peer && other < worldSize; ++other) {
        const bool unknown = *peer < 0 || *peer >= worldSize || *peer == rank;
        if (unknown || other == *peer) {
          (*counts)[other].count(!unknown);
        }
      }
    }
  }

  std::vector<ChannelRefusals> sends;
  std::vector<ChannelRefusals> receives;
};

}  // namespace car
