#include "exchange/shm_channels.h"

#include <algorithm>
#include <limits>

#include "format/dtype.h"

namespace car {
namespace {

constexpr size_t kSlots = 4;
// The bell, and each Channel before its slots, have this much room.
constexpr size_t kHeadBytes = kPieceAlignment;
// A peer's failure ends a message, however many collectives that peer had made.
constexpr uint64_t kAnyStep = std::numeric_limits<uint64_t>::max();

size_t slotBytesFor(int worldSize) {
  return roundUp(divideUp(kMiB, kSlots * worldSize), kPieceAlignment);
}

}  // namespace

struct ShmChannels::Channel {
  std::byte* slot(uint64_t chunk, size_t bytes) {
    static_assert(sizeof(Channel) <= kHeadBytes);
    return reinterpret_cast<std::byte*>(this) + kHeadBytes + (chunk % kSlots * bytes);
  }

  /// These count the chunks of all messages so far. Each count has one writer.
  alignas(64) std::atomic<uint64_t> posted;
  alignas(64) std::atomic<uint64_t> taken;
  alignas(64) Signature calls[kSlots];
  /// These are the sender's refusals on this channel, as of each slot's chunk.
  ChannelRefusals refusals[kSlots];
};

struct ShmChannels::End {
  bool isDone() const { return channel == nullptr || channel->taken == last; }
  int peer() const { return message->spec.rank; }

  /// Returns the first element of the next chunk, and the chunk's number of elements.
  std::pair<int64_t, int64_t> range() const {
    const int64_t begin = static_cast<int64_t>(next - first) * perChunk;
    return {begin, std::min(perChunk, message->tensor.count - begin)};
  }

  const Message* message = nullptr;
  Channel* channel = nullptr;
  Signature call{};
  int64_t perChunk = 0;
  /// These are in the channel's count of chunks. `last` is one past the message's final chunk.
  uint64_t first = 0;
  uint64_t next = 0;
  uint64_t last = 0;
};

size_t ShmChannels::roomBytes(int worldSize) {
  return kHeadBytes + (worldSize * (kHeadBytes + (kSlots * slotBytesFor(worldSize))));
}

ShmChannels::ShmChannels(ShmPeers& peers, size_t offset, Compute& compute)
    : peers_(peers),
      offset_(offset),
      slotBytes_(slotBytesFor(peers.worldSize())),
      compute_(compute) {}

Signal& ShmChannels::bellOf(int rank) const {
  return *reinterpret_cast<Signal*>(peers_.roomOf(rank) + offset_);
}

ShmChannels::Channel& ShmChannels::channel(int from, int to) const {
  return *reinterpret_cast<Channel*>(peers_.roomOf(from) + offset_ + kHeadBytes +
                                     (to * (kHeadBytes + (kSlots * slotBytes_))));
}

void ShmChannels::ring(int rank) const {
  ++bellOf(rank).value;
  bellOf(rank).wake();
}

// The receiver has taken all of the previous message, and nothing of this one yet.
ShmChannels::End ShmChannels::open(const std::optional<Message>& message, uint64_t refusals) {
  if (!message) {
    return {};
  }
  const AddressedSpec& spec = message->spec;
  Channel& used = spec.kind == Operator::kSend ? channel(peers_.rank(), spec.rank)
                                               : channel(spec.rank, peers_.rank());
  Signature call = signatureOf(spec);
  call.refusals = refusals;
  peers_.announce(call);
  const auto perChunk = static_cast<int64_t>(slotBytes_ / elementBytes(spec.dtype));
  const uint64_t first = used.taken;
  return {&*message,
          &used,
          call,
          perChunk,
          first,
          first,
          first + std::max<int64_t>(divideUp(spec.count, perChunk), 1)};
}

bool ShmChannels::post(End& end) {
  if (end.next == end.last ||
      (end.next - end.channel->taken == kSlots && keeps(Guard::kRingWait))) {
    return false;
  }
  stall(Point::kSend);
  const auto [begin, count] = end.range();
  compute_.pack(end.message->tensor, begin, count, end.channel->slot(end.next, slotBytes_));
  end.channel->calls[end.next % kSlots] = end.call;
  end.channel->refusals[end.next % kSlots] = refused_.of(Operator::kSend, end.peer());
  end.channel->posted = ++end.next;
  ring(end.peer());
  return true;
}

bool ShmChannels::take(End& end) {
  if (end.next == end.last || end.next == end.channel->posted) {
    return false;
  }
  stall(Point::kRead);
  Signature expected = signatureOf(matchOf(end.message->spec, peers_.rank()));
  expected.refusals = end.call.refusals;
  if (const Signature& theirs = end.channel->calls[end.next % kSlots]; theirs != expected) {
    peers_.disagree(end.peer(), end.call, theirs);
  }
  // The counts of all calls may be equal by chance, since ranks differ in the messages they have.
  const ChannelRefusals ours = refused_.of(Operator::kRecv, end.peer());
  if (const auto theirs = end.channel->refusals[end.next % kSlots]; !ours.canEqual(theirs)) {
    peers_.disagree(end.peer(), {end.call.options, end.call.count, ours.addressed()},
                    {expected.options, expected.count, theirs.addressed()}, Cause::kLostMessage);
  }
  const auto [begin, count] = end.range();
  compute_.unpack(end.channel->slot(end.next, slotBytes_), end.message->tensor, begin, count);
  end.channel->taken = ++end.next;
  ring(end.peer());
  return true;
}

// Only the other ends are watched. Other ranks may have left, as a pipeline's first stages do.
void ShmChannels::transfer(const Messages& messages, uint64_t refusals) {
  End out = open(messages.sent, refusals);
  End in = open(messages.received, refusals);
  Signal& bell = bellOf(peers_.rank());
  while (true) {
    peers_.throwIfFailed();
    const uint32_t seen = bell.value;
    const bool posted = post(out);
    if (take(in) || posted) {
      continue;
    }
    const End& late = out.isDone() ? in : out;
    if (late.isDone()) {
      return;
    }
    peers_.await(bell, seen, late.peer(), [&](Seconds waited) {
      for (const End* end : {&out, &in}) {
        if (!end->isDone()) {
          peers_.throwIfPeerIsLost(end->peer(), kAnyStep, waited,
                                   [&] { return bell.value == seen; });
        }
      }
    });
  }
}

}  // namespace car
