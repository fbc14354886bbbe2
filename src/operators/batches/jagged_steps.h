// The local steps of the jagged all-to-all, for both host and device.
//
// A sender numbers its bags shard by shard, in their owners' order. It counts the indices of each,
// scans those counts, and writes the bags into its messages. An owner numbers its bags as its
// output has them, scans their lengths, and copies them out of the messages.
#pragma once

#include "operators/batches/cells.h"
#include "operators/batches/jagged.h"

namespace car::jagged {

struct ShardPlace {
  int64_t feature;
  int64_t owner;
  Interval rows;
};

/// The offsets are those of the messages to and from this peer, in bytes.
struct Peer {
  int64_t firstShard;
  int64_t firstSample;
  int64_t sentAt;
  int64_t receivedAt;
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

struct Message {
  CAR_INLINE Finding& finding() const { return *reinterpret_cast<Finding*>(data); }
  CAR_INLINE int64_t* counts() const { return reinterpret_cast<int64_t*>(data + sizeof(Finding)); }
  CAR_INLINE int32_t* starts() const {
    return reinterpret_cast<int32_t*>(data + format.startsAt());
  }
  CAR_INLINE Cells indices() const {
    return {data + format.indicesAt(bags),
            format.indexBytes == sizeof(int32_t) ? DType::kInt32 : DType::kInt64};
  }
  CAR_INLINE Cells weights() const { return {data + format.weightsAt(bags), format.weightType}; }

  JaggedFormat format;
  std::byte* data;
  int64_t bags;
};

/// What both ends of a rank know. `peers` has an entry for each rank, and then the ends.
struct Ends {
  CAR_INLINE int64_t batchOf(int64_t of) const {
    return peers[of + 1].firstSample - peers[of].firstSample;
  }
  CAR_INLINE int64_t shardsOf(int64_t of) const {
    return peers[of + 1].firstShard - peers[of].firstShard;
  }

  JaggedFormat format;
  int64_t rank;
  const Peer* peers;
  std::byte* messages;
};

struct Sender : Ends {
  /// Calls `body(position, index)` for a bag's indices, but never beyond the end of `indices`.
  template <class Body>
  CAR_INLINE void forEachIndex(int64_t bag, const Body& body) const {
    const int64_t given = (shards[bag / batch].feature * batch) + (bag % batch);
    for (int64_t i = starts[given]; i < std::min(starts[given + 1], indexCount); ++i) {
      body(i, indices[i]);
    }
  }

  CAR_INLINE int64_t firstPlaceOf(int64_t owner) const {
    return places[peers[owner].firstShard * batch];
  }

  CAR_INLINE int64_t countFor(int64_t owner) const {
    return firstPlaceOf(owner + 1) - firstPlaceOf(owner);
  }

  CAR_INLINE Message messageTo(int64_t owner) const {
    return {format, messages + peers[owner].sentAt, shardsOf(owner) * batch};
  }

  CAR_INLINE Finding finding() const {
    using About = BadIndex::About;
    if (const int64_t at = faults->negativeLength; at != Faults::kNowhere) {
      return {1, {About::kLength, lengths[at], at, 0, rank}};
    }
    if (const int64_t sum = starts[givenBags]; isPadded ? sum > indexCount : sum != indexCount) {
      return {1, {About::kLengths, sum, 0, indexCount, rank}};
    }
    if (const int64_t at = faults->strayIndex; at != Faults::kNowhere) {
      const int64_t bag = countWhile(givenBags, [&](int64_t i) { return starts[i + 1] <= at; });
      return {1, {About::kSentIndex, indices[at], at, tableRows[bag / batch], rank}};
    }
    return {};
  }

  Cells lengths;
  Cells indices;
  Cells weights;
  int64_t indexCount;
  bool isPadded;
  int64_t batch;
  /// These count the bags of the input, and those of all shards.
  int64_t givenBags;
  int64_t sentBags;
  const ShardPlace* shards;
  const int64_t* tableRows;
  Faults* faults;
  /// After the scans, these say where those two kinds of bags start, and where the last ends.
  int64_t* starts;
  int64_t* places;
};

struct ReadLengths : Sender {
  CAR_INLINE void operator()(int64_t bag) const {
    const int64_t length = bag < givenBags ? lengths[bag] : 0;
    if (length < 0) {
      lowerTo(faults->negativeLength, bag);
    }
    // The sum then cannot overflow, and is still too large.
    starts[bag] = std::clamp<int64_t>(length, 0, indexCount + 1);
  }
};

struct CountIndices : Sender {
  CAR_INLINE void operator()(int64_t bag) const {
    int64_t count = 0;
    if (bag < sentBags) {
      const ShardPlace shard = shards[bag / batch];
      forEachIndex(bag, [&](int64_t position, int64_t index) {
        count += index >= shard.rows.begin && index < shard.rows.end ? 1 : 0;
        if (index < 0 || index >= tableRows[shard.feature]) {
          lowerTo(faults->strayIndex, position);
        }
      });
    }
    places[bag] = count;
  }
};

struct WriteHeads : Sender {
  CAR_INLINE void operator()(int64_t owner) const {
    const Message message = messageTo(owner);
    message.finding() = finding();
    for (int64_t each = 0; each < format.ranks; ++each) {
      message.counts()[each] = countFor(each);
    }
    message.starts()[message.bags] =
        static_cast<int32_t>(std::min(countFor(owner), format.capacity));
  }
};

struct WriteBags : Sender {
  CAR_INLINE void operator()(int64_t bag) const {
    const ShardPlace shard = shards[bag / batch];
    const Message message = messageTo(shard.owner);
    int64_t place = std::min(places[bag] - firstPlaceOf(shard.owner), format.capacity);
    message.starts()[bag - (peers[shard.owner].firstShard * batch)] = static_cast<int32_t>(place);
    forEachIndex(bag, [&](int64_t position, int64_t index) {
      if (index >= shard.rows.begin && index < shard.rows.end && place < format.capacity) {
        message.indices().set(place, index - shard.rows.begin);
        if (format.weightBytes > 0) {
          message.weights().copy(place, weights, position);
        }
        ++place;
      }
    });
  }
};

/// A failed exchange leaves zeros in all messages, which then have only empty bags. Across hosts,
/// ranks may disagree unnoticed, so no place that a message gives is used beyond the capacity.
struct Owner : Ends {
  struct Bag {
    Message message;
    int64_t number;
  };

  CAR_INLINE Message messageFrom(int64_t sender) const {
    return {format, messages + peers[sender].receivedAt, shardsOf(rank) * batchOf(sender)};
  }

  CAR_INLINE Bag find(int64_t bag) const {
    const int64_t samples = peers[format.ranks].firstSample;
    const int64_t sample = bag % samples;
    const int64_t sender =
        countWhile(format.ranks, [&](int64_t i) { return peers[i + 1].firstSample <= sample; });
    return {messageFrom(sender),
            (bag / samples * batchOf(sender)) + sample - peers[sender].firstSample};
  }

  Cells offsets;
  Cells indices;
  Cells weights;
  int64_t bags;
  Finding* verdict;
  /// After the scan, this says where each bag starts, and where the last ends.
  int64_t* starts;
};

/// All ranks get the same findings and counts, and so reach the same verdict.
struct Judge : Owner {
  CAR_INLINE void operator()(int64_t /*only*/) const {
    Finding found{};
    for (int64_t sender = 0; sender < format.ranks && found.isBad == 0; ++sender) {
      found = messageFrom(sender).finding();
    }
    for (int64_t owner = 0; owner < format.ranks && found.isBad == 0; ++owner) {
      int64_t total = 0;
      for (int64_t sender = 0; sender < format.ranks; ++sender) {
        total += messageFrom(sender).counts()[owner];
      }
      if (total > format.capacity) {
        found = {1, {BadIndex::About::kCapacity, total, 0, format.capacity, owner}};
      }
    }
    *verdict = found;
  }
};

struct MeasureBags : Owner {
  CAR_INLINE void operator()(int64_t bag) const {
    starts[bag] = 0;
    if (bag < bags && verdict->isBad == 0) {
      const Bag found = find(bag);
      const int32_t* sent = found.message.starts() + found.number;
      starts[bag] = std::clamp(int64_t{sent[1]} - sent[0], int64_t{0}, format.capacity);
    }
  }
};

struct ReadBags : Owner {
  CAR_INLINE void operator()(int64_t bag) const {
    offsets.set(bag, std::min(starts[bag], format.capacity));
    if (bag == bags || starts[bag] == starts[bag + 1]) {
      return;
    }
    const Bag found = find(bag);
    const int64_t shift = found.message.starts()[found.number] - starts[bag];
    for (int64_t place = starts[bag]; place < std::min(starts[bag + 1], format.capacity); ++place) {
      const int64_t source = std::clamp(place + shift, int64_t{0}, format.capacity - 1);
      indices.set(place, found.message.indices()[source]);
      if (format.weightBytes > 0) {
        weights.copy(place, found.message.weights(), source);
      }
    }
  }
};

struct ClearRest : Owner {
  CAR_INLINE void operator()(int64_t place) const {
    if (place >= starts[bags]) {
      indices.clear(place);
      if (format.weightBytes > 0) {
        weights.clear(place);
      }
    }
  }
};

}  // namespace car::jagged
