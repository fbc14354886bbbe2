// The step by which an owner reads its messages of the jagged all-to-all, on the CPU or a GPU.
//
// A message has its bags shard by shard, and the output has each shard's bags rank by rank. The
// messages say where their bags start, so a sum over the senders finds any bag's place.
#pragma once

#include "operators/batches/jagged_messages.h"

namespace car::jagged {

/// There are tiles for each shard and sender, and then `endTiles` for what follows the last bag.
/// Across hosts, ranks may disagree unnoticed, so no place that a message gives is used unchecked.
struct ReadMessages : Ends {
  template <class Team>
  CAR_INLINE void operator()(const Team& team, int64_t tile) const {
    const bool isBad = sumOver(team, 0, format.ranks, [&](int64_t each) {
                         return team.hasFailed() || messageFrom(each).finding().isBad != 0 ||
                                        countFor(each) > format.capacity
                                    ? 1
                                    : 0;
                       }) > 0;
    if (tile < bagTiles) {
      readBags(team, tile, isBad);
      return;
    }
    const int64_t end = isBad ? 0 : countFor(rank);
    const int64_t span = divideUp(format.capacity - end, endTiles);
    const int64_t first = end + ((tile - bagTiles) * span);
    for (int64_t place = first + team.thread(); place < std::min(first + span, format.capacity);
         place += Team::kSize) {
      indices.clear(place);
      if (format.weightBytes > 0) {
        weights.clear(place);
      }
    }
    if (tile == bagTiles + endTiles - 1 && team.thread() == 0) {
      offsets.set(shardsOf(rank) * samples(), end);
      if (isBad) {
        team.report(firstFault());
      }
    }
  }

  CAR_INLINE int64_t samples() const { return peers[format.ranks].firstSample; }

  CAR_INLINE int64_t countFor(int64_t owner) const {
    constexpr int64_t kMost = int64_t{1} << 48;
    int64_t total = 0;
    for (int64_t sender = 0; sender < format.ranks; ++sender) {
      total += std::clamp(messageFrom(sender).counts()[owner], int64_t{0}, int64_t{kMost});
    }
    return total;
  }

  /// All ranks get the same findings and counts, and so name the same fault.
  CAR_INLINE BadIndex firstFault() const {
    for (int64_t sender = 0; sender < format.ranks; ++sender) {
      if (const Finding& finding = messageFrom(sender).finding(); finding.isBad != 0) {
        return finding.badIndex;
      }
    }
    int64_t owner = 0;
    while (owner + 1 < format.ranks && countFor(owner) <= format.capacity) {
      ++owner;
    }
    return {BadIndex::About::kCapacity, countFor(owner), 0, format.capacity, owner};
  }

  template <class Team>
  CAR_INLINE void readBags(const Team& team, int64_t tile, bool areEmpty) const {
    const int64_t shard = tile / tiles.count / format.ranks;
    const int64_t sender = tile / tiles.count % format.ranks;
    const Interval bags = tiles.samplesOf(tile % tiles.count, batchOf(sender));
    const Message message = messageFrom(sender);
    const int32_t* starts = message.starts() + (shard * batchOf(sender));
    const int64_t shift = sumOver(team, 0, format.ranks,
                                  [&](int64_t each) {
                                    const int64_t earlier = shard + (each < sender ? 1 : 0);
                                    return messageFrom(each).starts()[earlier * batchOf(each)];
                                  }) -
                          starts[0];
    const int64_t firstBag = (shard * samples()) + peers[sender].firstSample;
    for (int64_t bag = bags.begin + team.thread(); bag < bags.end; bag += Team::kSize) {
      offsets.set(firstBag + bag, areEmpty ? 0 : withinCapacity(starts[bag] + shift));
    }
    const int64_t count = areEmpty ? 0 : withinCapacity(message.counts()[rank]);
    const Cells sent = message.indices();
    const Cells sentWeights = message.weights(count);
    forEachLoaded(
        team, std::max({int64_t{starts[bags.begin]}, -shift, int64_t{0}}),
        std::min({int64_t{starts[bags.end]}, format.capacity - shift, count}),
        [&](int64_t place) { return sent[place]; },
        [&](int64_t place, int64_t index) {
          indices.set(place + shift, index);
          if (format.weightBytes > 0) {
            weights.copy(place + shift, sentWeights, place);
          }
        });
  }

  Cells offsets;
  Cells indices;
  Cells weights;
  SampleTiles tiles;
  int64_t bagTiles;
  int64_t endTiles;
};

}  // namespace car::jagged
