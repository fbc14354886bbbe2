// The messages of the jagged all-to-all, and what the steps at both of their ends know.
#pragma once

#include "operators/batches/cells.h"
#include "operators/batches/jagged.h"
#include "operators/batches/team.h"

namespace car::jagged {

/// The offsets are those of the messages to and from this peer, in bytes.
struct Peer {
  int64_t firstShard;
  int64_t firstSample;
  int64_t sentAt;
  int64_t receivedAt;
};

/// How a batch is cut into tiles of neighbouring samples.
struct SampleTiles {
  /// There are `lists` such batches, with about `indices` indices in all. Each tile adds up a
  /// number for every tile before it, so they must not be many more than a GPU runs at once.
  static SampleTiles of(int64_t batch, int64_t lists, int64_t indices) {
    constexpr int64_t kIndicesInTile = 2048;
    constexpr int64_t kMostTiles = 2048;
    const int64_t wanted =
        std::min(std::max(indices, 8 * batch * lists) / kIndicesInTile, kMostTiles);
    const int64_t inBatch = std::max<int64_t>(wanted / std::max<int64_t>(lists, 1), 1);
    const int64_t samples = std::max<int64_t>(divideUp(batch, inBatch), 1);
    return {samples, divideUp(batch, samples)};
  }

  CAR_INLINE Interval samplesOf(int64_t tile, int64_t batch) const {
    return {std::min(tile * samples, batch), std::min((tile + 1) * samples, batch)};
  }

  int64_t samples;
  int64_t count;
};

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

  /// `count` is the number of the message's indices.
  CAR_INLINE Cells weights(int64_t count) const {
    return {data + format.weightsAt(bags, count), format.weightType};
  }

  JaggedFormat format;
  std::byte* data;
  int64_t bags;
};

/// `peers` has an entry for each rank, and then the ends.
struct Ends {
  CAR_INLINE int64_t batchOf(int64_t of) const {
    return peers[of + 1].firstSample - peers[of].firstSample;
  }
  CAR_INLINE int64_t shardsOf(int64_t of) const {
    return peers[of + 1].firstShard - peers[of].firstShard;
  }

  CAR_INLINE Message messageTo(int64_t owner) const {
    return {format, messages + peers[owner].sentAt, shardsOf(owner) * batchOf(rank)};
  }

  CAR_INLINE Message messageFrom(int64_t sender) const {
    return {format, messages + (sender == rank ? peers[rank].sentAt : peers[sender].receivedAt),
            shardsOf(rank) * batchOf(sender)};
  }

  CAR_INLINE int64_t withinCapacity(int64_t place) const {
    return std::clamp<int64_t>(place, 0, format.capacity);
  }

  JaggedFormat format;
  int64_t rank;
  const Peer* peers;
  std::byte* messages;
};

}  // namespace car::jagged
