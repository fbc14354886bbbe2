// The steps by which a rank writes its messages of the jagged all-to-all, on the CPU or a GPU.
//
// The *given* tiles are those of the input, feature by feature. The *sent* tiles are those of each
// shard's feature, with the shards in their owners' order. A tile finds where it starts by adding
// up the sizes of the tiles before it. No length is trusted: positions stay within the indices,
// and places within the capacity.
#pragma once

#include "operators/batches/jagged_messages.h"

namespace car::jagged {

struct ShardPlace {
  CAR_INLINE bool has(int64_t index) const { return index >= rows.begin && index < rows.end; }
  CAR_INLINE bool hasAllRows() const { return rows.end - rows.begin == tableRows; }

  int64_t feature;
  int64_t owner;
  Interval rows;
  int64_t tableRows;
};

/// Each has the first position with that fault, or kNowhere.
struct Faults {
  static constexpr int64_t kNowhere = INT64_MAX;

  int64_t negativeLength = kNowhere;
  int64_t strayIndex = kNowhere;
};

CAR_INLINE void lowerTo(int64_t& least, int64_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<long long*>(&least), value);
#else
  least = std::min(least, value);
#endif
}

struct Sender : Ends {
  /// A sum of these cannot overflow, and is still too large if a length is.
  CAR_INLINE int64_t lengthOf(int64_t bag) const {
    return std::clamp<int64_t>(lengths[bag], 0, indexCount + 1);
  }

  CAR_INLINE const ShardPlace& shardOf(int64_t tile) const { return shards[tile / tiles.count]; }

  CAR_INLINE int64_t givenTileOf(int64_t tile) const {
    return (shardOf(tile).feature * tiles.count) + (tile % tiles.count);
  }

  CAR_INLINE int64_t firstTileOf(int64_t owner) const {
    return peers[owner].firstShard * tiles.count;
  }

  CAR_INLINE Interval withinIndices(int64_t begin, int64_t length) const {
    return {std::min(begin, indexCount), std::min(begin + length, indexCount)};
  }

  /// Returns where a sent tile's indices are in the input.
  template <class Team>
  CAR_INLINE Interval positionsOf(const Team& team, int64_t tile) const {
    const int64_t given = givenTileOf(tile);
    return withinIndices(sumOver(team, 0, given, [&](int64_t i) { return tileLengths[i]; }),
                         tileLengths[given]);
  }

  /// Returns how many indices these sent tiles have for their shards.
  template <class Team>
  CAR_INLINE int64_t countOf(const Team& team, int64_t begin, int64_t end) const {
    return sumOver(team, begin, end, [&](int64_t tile) {
      return shardOf(tile).hasAllRows() ? std::min(tileLengths[givenTileOf(tile)], indexCount)
                                        : tileCounts[tile];
    });
  }

  Cells lengths;
  Cells indices;
  Cells weights;
  int64_t indexCount;
  bool isPadded;
  int64_t batch;
  SampleTiles tiles;
  int64_t givenTiles;
  const ShardPlace* shards;
  Faults* faults;
  /// The steps fill these: one for each given tile, each sent tile, and each rank.
  int64_t* tileLengths;
  int64_t* tileCounts;
  int64_t* sentWords;
};

/// This step is for each given tile.
struct AddLengths : Sender {
  template <class Team>
  CAR_INLINE void operator()(const Team& team, int64_t tile) const {
    const Interval samples = tiles.samplesOf(tile % tiles.count, batch);
    const int64_t first = tile / tiles.count * batch;
    const int64_t sum = sumOver(team, first + samples.begin, first + samples.end, [&](int64_t bag) {
      if (lengths[bag] < 0) {
        lowerTo(faults->negativeLength, bag);
      }
      return lengthOf(bag);
    });
    if (team.thread() == 0) {
      tileLengths[tile] = sum;
    }
  }
};

/// This step is for each sent tile, and is needed only if some table is cut by rows.
struct CountIndices : Sender {
  template <class Team>
  CAR_INLINE void operator()(const Team& team, int64_t tile) const {
    const ShardPlace shard = shardOf(tile);
    if (shard.hasAllRows()) {
      return;
    }
    const Interval positions = positionsOf(team, tile);
    const int64_t count = sumOver(team, positions.begin, positions.end,
                                  [&](int64_t i) { return shard.has(indices[i]) ? 1 : 0; });
    if (team.thread() == 0) {
      tileCounts[tile] = count;
    }
  }
};

/// This step is for each sent tile. Its indices follow each other in the message too, unless the
/// table is cut by rows. Then a thread picks those of one bag.
struct WriteBags : Sender {
  template <class Team>
  CAR_INLINE void operator()(const Team& team, int64_t tile) const {
    const ShardPlace shard = shardOf(tile);
    const Interval positions = positionsOf(team, tile);
    const int64_t firstPlace = countOf(team, firstTileOf(shard.owner), tile);
    const int64_t count =
        withinCapacity(firstPlace + countOf(team, tile, firstTileOf(shard.owner + 1)));
    const Message message = messageTo(shard.owner);
    const auto write = [&, sent = message.indices(), sentWeights = message.weights(count)](
                           int64_t place, int64_t position, int64_t index) {
      if (place < count) {
        sent.set(place, index - shard.rows.begin);
        if (format.weightBytes > 0) {
          sentWeights.copy(place, weights, position);
        }
      }
    };
    forEachLoaded(
        team, positions.begin, positions.end, [&](int64_t position) { return indices[position]; },
        [&](int64_t position, int64_t index) {
          if (index < 0 || index >= shard.tableRows) {
            lowerTo(faults->strayIndex, position);
          } else if (shard.hasAllRows()) {
            write(firstPlace + position - positions.begin, position, index);
          }
        });

    const Interval samples = tiles.samplesOf(tile % tiles.count, batch);
    int32_t* starts =
        message.starts() + (((tile / tiles.count) - peers[shard.owner].firstShard) * batch);
    int64_t nextPosition = positions.begin;
    int64_t nextPlace = firstPlace;
    for (int64_t first = samples.begin; first < samples.end; first += Team::kSize) {
      const int64_t sample = first + team.thread();
      const int64_t length = sample < samples.end ? lengthOf((shard.feature * batch) + sample) : 0;
      const PrefixSum given = team.scan(length);
      PrefixSum kept = given;
      if (!shard.hasAllRows()) {
        kept =
            pick(team, shard, withinIndices(nextPosition + given.before, length), nextPlace, write);
      }
      if (sample < samples.end) {
        starts[sample] = static_cast<int32_t>(withinCapacity(nextPlace + kept.before));
      }
      nextPosition += given.total;
      nextPlace += kept.total;
    }
  }

  /// Each thread writes the shard's indices of its own bag, after those of the threads before it.
  template <class Team, class Write>
  CAR_INLINE PrefixSum pick(const Team& team, const ShardPlace& shard, Interval bag, int64_t place,
                            const Write& write) const {
    int64_t count = 0;
    for (int64_t position = bag.begin; position < bag.end; ++position) {
      count += shard.has(indices[position]) ? 1 : 0;
    }
    const PrefixSum kept = team.scan(count);
    place += kept.before;
    for (int64_t position = bag.begin; position < bag.end; ++position) {
      if (const int64_t index = indices[position]; shard.has(index)) {
        write(place++, position, index);
      }
    }
    return kept;
  }
};

/// This step has a tile for each owner, whose count it writes into every message.
struct WriteHeads : Sender {
  template <class Team>
  CAR_INLINE void operator()(const Team& team, int64_t owner) const {
    const int64_t count = countOf(team, firstTileOf(owner), firstTileOf(owner + 1));
    const int64_t sum = sumOver(team, 0, givenTiles, [&](int64_t i) { return tileLengths[i]; });
    for (int64_t each = team.thread(); each < format.ranks; each += Team::kSize) {
      messageTo(each).counts()[owner] = count;
    }
    if (team.thread() == 0) {
      const Message message = messageTo(owner);
      message.finding() = findingFor(sum);
      message.starts()[message.bags] = static_cast<int32_t>(withinCapacity(count));
      sentWords[owner] = format.end(message.bags, withinCapacity(count)) / int64_t{sizeof(int64_t)};
    }
  }

  CAR_INLINE Finding findingFor(int64_t sumOfLengths) const {
    using About = BadIndex::About;
    if (const int64_t at = faults->negativeLength; at != Faults::kNowhere) {
      return {1, {About::kLength, lengths[at], at, 0, rank}};
    }
    if (isPadded ? sumOfLengths > indexCount : sumOfLengths != indexCount) {
      return {1, {About::kLengths, sumOfLengths, 0, indexCount, rank}};
    }
    if (const int64_t at = faults->strayIndex; at != Faults::kNowhere) {
      return {1, {About::kSentIndex, indices[at], at, tableRowsAt(at), rank}};
    }
    return {};
  }

  CAR_INLINE int64_t tableRowsAt(int64_t position) const {
    int64_t tile = 0;
    for (int64_t end = tileLengths[0]; end <= position; end += tileLengths[tile]) {
      ++tile;
    }
    const ShardPlace* shard = shards;
    while (shard->feature != tile / tiles.count) {
      ++shard;
    }
    return shard->tableRows;
  }
};

}  // namespace car::jagged
