// The staged form of the jagged all-to-all: local steps around one exchange.
#pragma once

#include "operators/batches/jagged_owner.h"
#include "operators/batches/jagged_sender.h"

namespace car::jagged {

/// The messages that are sent come first in one buffer, and then those that are received. A rank
/// reads its own where it has written it.
inline std::vector<Peer> peersOf(const JaggedAllToAll& call) {
  const Owners& owners = call.owners;
  std::vector<Peer> peers(owners.ranks() + 1);
  int64_t at = 0;
  for (int64_t peer = 0; peer <= owners.ranks(); ++peer) {
    peers[peer] = {owners.firstShards[peer], owners.firstSamples[peer], at, 0};
    if (peer < owners.ranks()) {
      at += call.format.roomFor(owners.shardsOf(peer) * owners.batches[call.rank]);
    }
  }
  for (int64_t peer = 0; peer <= owners.ranks(); ++peer) {
    peers[peer].receivedAt = at;
    if (peer < owners.ranks() && peer != call.rank) {
      at += call.format.roomFor(owners.shardsOf(call.rank) * owners.batches[peer]);
    }
  }
  return peers;
}

/// The exchange names no output to poison, since the owner's step looks for a failure itself.
inline Rearrangement exchangeOf(const JaggedAllToAll& call, std::span<const Peer> peers,
                                const Sender& sender) {
  const auto words = [&](int64_t begin, int64_t end) {
    return flatLayout(sender.messages + begin, DType::kInt64,
                      (end - begin) / int64_t{sizeof(int64_t)});
  };
  std::vector<Layout> sent;
  std::vector<Layout> received;
  sent.reserve(call.owners.ranks());
  received.reserve(call.owners.ranks());
  for (int64_t peer = 0; peer < call.owners.ranks(); ++peer) {
    sent.push_back(words(peers[peer].sentAt, peers[peer + (peer == call.rank ? 0 : 1)].sentAt));
    received.push_back(words(peers[peer].receivedAt, peers[peer + 1].receivedAt));
  }
  Rearrangement exchange = call.exchange.between(std::move(sent), std::move(received), words(0, 0));
  exchange.sentCounts = sender.sentWords;
  return exchange;
}

/// Some tables in one list of words, which is uploaded at once.
struct WordTables {
  /// Returns the table's offset in bytes.
  template <class T>
  size_t add(const std::vector<T>& table) {
    const size_t first = words.size();
    for (const T& entry : table) {
      const auto more = std::bit_cast<std::array<int64_t, sizeof(T) / sizeof(int64_t)>>(entry);
      words.insert(words.end(), more.begin(), more.end());
    }
    return first * sizeof(int64_t);
  }

  std::vector<int64_t> words;
};

/// `steps` are HostSteps or GpuSteps.
template <class LocalSteps>
void run(const JaggedAllToAll& call, const LocalSteps& steps) {
  std::vector<Borrowed> held;
  const auto flat = [&](const std::optional<Layout>& tensor) {
    return tensor ? Cells{held.emplace_back(steps.flat(*tensor)).get(), tensor->dtype} : Cells{};
  };

  const Owners& owners = call.owners;
  const std::vector<Peer> peers = peersOf(call);
  std::vector<ShardPlace> shards;
  shards.reserve(owners.shards());
  for (const int64_t shard : owners.byOwner) {
    const int64_t feature = owners.features[shard];
    shards.push_back({feature, owners.owners[shard], call.rows[shard], call.tableRows[feature]});
  }
  WordTables tables;
  const size_t peersAt = tables.add(peers);
  const size_t shardsAt = tables.add(shards);
  const size_t faultsAt = tables.add(std::vector<Faults>(1));
  const Borrowed uploaded = steps.upload(tables.words);

  const int64_t batch = owners.batches[call.rank];
  const auto tiles = SampleTiles::of(batch, owners.shards(), call.input.indices.count);
  const int64_t givenTiles = owners.featureCount * tiles.count;
  const int64_t sentTiles = owners.shards() * tiles.count;
  const Borrowed room = steps.borrow(peers.back().receivedAt +
                                     ((givenTiles + sentTiles + owners.ranks()) * sizeof(int64_t)));
  auto* sums = reinterpret_cast<int64_t*>(room.get() + peers.back().receivedAt);
  const Ends ends{call.format, call.rank, reinterpret_cast<Peer*>(uploaded.get() + peersAt),
                  room.get()};
  const Sender sender{ends,
                      flat(call.input.bags),
                      flat(call.input.indices),
                      flat(call.input.weights),
                      call.input.indices.count,
                      call.isPadded,
                      batch,
                      tiles,
                      givenTiles,
                      reinterpret_cast<ShardPlace*>(uploaded.get() + shardsAt),
                      reinterpret_cast<Faults*>(uploaded.get() + faultsAt),
                      sums,
                      sums + givenTiles,
                      sums + givenTiles + sentTiles};
  const int64_t lists = owners.shardsOf(call.rank) * owners.ranks();
  const int64_t capacity = call.format.capacity;
  const auto ownTiles = SampleTiles::of(std::ranges::max(owners.batches), lists, capacity);
  constexpr int64_t kClearedInTile = 16384;
  const ReadMessages owner{
      ends,     flat(call.output.bags), flat(call.output.indices),      flat(call.output.weights),
      ownTiles, lists * ownTiles.count, (capacity / kClearedInTile) + 1};

  const bool areWhole = std::ranges::all_of(shards, [](auto shard) { return shard.hasAllRows(); });
  steps.forEachTile(givenTiles, AddLengths{sender});
  steps.forEachTile(areWhole ? 0 : sentTiles, CountIndices{sender});
  steps.forEachTile(sentTiles, WriteBags{sender});
  steps.forEachTile(owners.ranks(), WriteHeads{sender});
  steps.exchange(exchangeOf(call, peers, sender));
  steps.forEachTile(owner.bagTiles + owner.endTiles, owner);
}

}  // namespace car::jagged
