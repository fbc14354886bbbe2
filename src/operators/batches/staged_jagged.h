// The staged form of the jagged all-to-all: local steps around one exchange.
#pragma once

#include "operators/batches/jagged_steps.h"

namespace car::jagged {

/// The messages that are sent come first in one buffer, and then those that are received.
inline std::vector<Peer> peersOf(const JaggedAllToAll& call) {
  const Owners& owners = call.owners;
  std::vector<Peer> peers(owners.ranks() + 1);
  int64_t at = 0;
  for (int64_t peer = 0; peer <= owners.ranks(); ++peer) {
    peers[peer] = {owners.firstShards[peer], owners.firstSamples[peer], at, 0};
    if (peer < owners.ranks()) {
      at += call.format.end(owners.shardsOf(peer) * owners.batches[call.rank]);
    }
  }
  for (int64_t peer = 0; peer <= owners.ranks(); ++peer) {
    peers[peer].receivedAt = at;
    if (peer < owners.ranks()) {
      at += call.format.end(owners.shardsOf(call.rank) * owners.batches[peer]);
    }
  }
  return peers;
}

inline Rearrangement exchangeOf(const JaggedAllToAll& call, std::span<const Peer> peers,
                                std::byte* messages) {
  const auto words = [&](int64_t begin, int64_t end) {
    return flatLayout(messages + begin, DType::kInt64, (end - begin) / int64_t{sizeof(int64_t)});
  };
  std::vector<Layout> sent;
  std::vector<Layout> received;
  for (size_t peer = 0; peer + 1 < peers.size(); ++peer) {
    sent.push_back(words(peers[peer].sentAt, peers[peer + 1].sentAt));
    received.push_back(words(peers[peer].receivedAt, peers[peer + 1].receivedAt));
  }
  return call.exchange.between(std::move(sent), std::move(received),
                               words(peers.front().receivedAt, peers.back().receivedAt));
}

/// `steps` are HostSteps or GpuSteps.
template <class LocalSteps>
void run(const JaggedAllToAll& call, const LocalSteps& steps) {
  std::vector<Borrowed> held;
  const auto upload = [&]<class T>(const std::vector<T>& table) {
    return reinterpret_cast<T*>(held.emplace_back(steps.upload(table)).get());
  };
  const auto room = [&](size_t bytes) { return held.emplace_back(steps.borrow(bytes)).get(); };
  const auto startsOf = [&](int64_t bags) {
    return reinterpret_cast<int64_t*>(room((bags + 1) * sizeof(int64_t)));
  };
  const auto flat = [&](const std::optional<Layout>& tensor) {
    return tensor ? Cells{held.emplace_back(steps.flat(*tensor)).get(), tensor->dtype} : Cells{};
  };

  const Owners& owners = call.owners;
  const std::vector<Peer> peers = peersOf(call);
  std::vector<ShardPlace> shards;
  shards.reserve(owners.shards());
  for (const int64_t shard : owners.byOwner) {
    shards.push_back({owners.features[shard], owners.owners[shard], call.rows[shard]});
  }
  const Ends group{call.format, call.rank, upload(peers), room(peers.back().receivedAt)};
  const int64_t batch = owners.batches[call.rank];
  const int64_t givenBags = call.input.bags.count;
  const int64_t sentBags = owners.shards() * batch;
  const Sender sender{group,
                      flat(call.input.bags),
                      flat(call.input.indices),
                      flat(call.input.weights),
                      call.input.indices.count,
                      call.isPadded,
                      batch,
                      givenBags,
                      sentBags,
                      upload(shards),
                      upload(call.tableRows),
                      upload(std::vector<Faults>(1)),
                      startsOf(givenBags),
                      startsOf(sentBags)};
  const int64_t ownBags = call.output.bags.count - 1;
  const Owner owner{group,
                    flat(call.output.bags),
                    flat(call.output.indices),
                    flat(call.output.weights),
                    ownBags,
                    reinterpret_cast<Finding*>(room(sizeof(Finding))),
                    startsOf(ownBags)};

  steps.forEach(givenBags + 1, ReadLengths{sender});
  steps.scan(sender.starts, givenBags + 1);
  steps.forEach(sentBags + 1, CountIndices{sender});
  steps.scan(sender.places, sentBags + 1);
  steps.forEach(owners.ranks(), WriteHeads{sender});
  steps.forEach(sentBags, WriteBags{sender});
  steps.exchange(exchangeOf(call, peers, group.messages));
  steps.forEach(1, Judge{owner});
  steps.forEach(ownBags + 1, MeasureBags{owner});
  steps.scan(owner.starts, ownBags + 1);
  steps.forEach(ownBags + 1, ReadBags{owner});
  steps.forEach(call.format.capacity, ClearRest{owner});
  steps.report(owner.verdict);
}

}  // namespace car::jagged
