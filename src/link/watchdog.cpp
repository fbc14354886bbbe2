#include "link/watchdog.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <utility>

#include "format/text.h"
#include "link/history.h"

namespace car {
namespace {

uint64_t read(uint64_t& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

void write(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value);
}

}  // namespace

Watchdog::Watchdog(int rank, std::vector<Mapping> pages, bool hasHeaps, Seconds timeout,
                   const Roster* roster, NcclLink* nccl)
    : rank_(rank),
      pages_(std::move(pages)),
      hasHeaps_(hasHeaps),
      timeout_(timeout),
      roster_(roster),
      nccl_(nccl),
      thread_([this] { run(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    quit_ = true;
  }
  wake_.notify_all();
  thread_.join();
}

uint64_t Watchdog::ticksIn(Seconds timeout) {
  return static_cast<uint64_t>(std::ceil(timeout / kTick));
}

bool Watchdog::hasStopped(int rank) const {
  return pages_[rank] && std::cmp_equal(read(page(rank).stoppedBy), rank + 1);
}

const char* Watchdog::whyStopped(int peer) const {
  const Watchdog* knower = this;
  // Across hosts, such a failure was taken over from the part, which has its own ranks and pages.
  if (const Watchdog* part = part_; part != nullptr && !pages_[peer]) {
    knower = part;
    peer = static_cast<int>(read(part->page(part->rank_).failure.peer));
  }
  return knower->hasStopped(peer) ? knower->page(peer).reason : nullptr;
}

bool Watchdog::hasFailed() {
  Failure& reported = page(rank_).failure;
  if (!failure_.isSet() && read(reported.step) != 0) {
    std::string reason = describe(reported);
    const auto peer = static_cast<int>(reported.peer);
    const auto cause = static_cast<Cause>(reported.cause);
    const bool lost = cause == Cause::kStopped || cause == Cause::kGone;
    if (const char* why = lost ? whyStopped(peer) : nullptr) {
      reason = concat("rank ", peer, " stopped: ", why);
      if (cause == Cause::kGone) {
        reason += concat("; rank ", reported.reporter, " waited for it for ",
                         static_cast<double>(reported.waitedMs) / 1000, " s");
      }
    }
    failure_.set(reason);
  }
  return failure_.isSet();
}

// The histories come from the GPU, since the host sees no replays, and may have queued later calls.
std::string Watchdog::lastCalls() {
  Status& own = page(rank_);
  const uint64_t step = read(own.failure.step);
  if (pages_.size() == 1 || (hasHeaps_ && step == 0)) {
    return {};
  }
  std::call_once(traced_, [&] {
    std::vector<CallHistory*> histories(pages_.size());
    for (int rank = 0; std::cmp_less(rank, pages_.size()); ++rank) {
      if (pages_[rank]) {
        histories[rank] = hasHeaps_ ? &own.histories[rank] : &page(rank).histories[0];
      }
    }
    lastCalls_ = step != 0 ? describeHistories(histories, "step", own.failure.reporter, step)
                           : describeHistories(histories, "step", rank_, read(own.ncclEntered));
  });
  return lastCalls_;
}

void Watchdog::throwIfFailed() {
  if (hasFailed()) {
    throw Error(failure_.reason() + lastCalls());
  }
}

void Watchdog::throwIfBadIndex() {
  const std::scoped_lock lock(badIndexMutex_);
  Status& own = page(rank_);
  if (const uint64_t filed = read(own.badIndices); filed != read(own.badIndicesRead)) {
    const BadIndex badIndex = own.badIndex;
    write(own.badIndicesRead, filed);
    throwBadIndex(badIndex);
  }
}

void Watchdog::stop(const std::string& reason) {
  if (!hasFailed()) {
    failure_.set(reason);
  }
  std::call_once(published_, [&] {
    Status& own = page(rank_);
    failure_.reason().copy(own.reason, sizeof(own.reason) - 1);
    write(own.stoppedBy, rank_ + 1);
  });
}

void Watchdog::passFailureTo(Watchdog& part) {
  part_ = &part;
}

// An aborted NCCL kernel runs on without its data, and may hand the peers garbage that looks like a
// result. So the peers are told first, and their closing kernels then fail the step.
void Watchdog::stopNccl(const std::string& reason) {
  stop(reason);
  for (size_t peer = 0; peer < pages_.size(); ++peer) {
    if (pages_[peer]) {
      uint64_t running = 0;
      std::atomic_ref(page(static_cast<int>(peer)).stoppedBy)
          .compare_exchange_strong(running, rank_ + 1);
    }
  }
  if (nccl_ != nullptr) {
    nccl_->abort();
  }
}

void Watchdog::stopNcclFor(const std::string& error, MessagePeers involved) {
  const std::string lost = whoIsLost(Seconds(0), involved);
  stopNccl(lost.empty() ? error : lost);
}

void Watchdog::throwIfAnyIsLost(Seconds waited, MessagePeers involved) {
  if (const std::string lost = whoIsLost(waited, involved); !lost.empty()) {
    stop(lost);
    throwIfFailed();
  }
}

// A rank that has died comes first, since others may have stopped because of it.
std::string Watchdog::whoIsLost(Seconds waited, MessagePeers involved) const {
  const uint64_t stoppedBy = read(page(rank_).stoppedBy);
  int stopped = static_cast<int>(stoppedBy) - 1;
  for (int peer = 0; stoppedBy == 0 && roster_ != nullptr && std::cmp_less(peer, pages_.size());
       ++peer) {
    if (!involved.has(peer)) {
      continue;
    }
    const bool gone = roster_->isGone(peer);
    if (hasStopped(peer)) {
      stopped = peer;
    } else if (gone) {
      return concat("rank ", peer, " has exited or closed its communicator, while rank ", rank_,
                    " waited for it for ", waited.count(), " s in an NCCL call");
    }
  }
  return stopped < 0 ? whoHasFailed(involved)
                     : concat("rank ", stopped, " stopped: ", page(stopped).reason);
}

// A collective meets a peer's failure before it gets to NCCL, but a message does not.
std::string Watchdog::whoHasFailed(MessagePeers involved) const {
  for (const int peer : {involved.dst, involved.src}) {
    if (peer != MessagePeers::kNone && pages_[peer] && read(page(peer).failure.step) != 0) {
      return describe(page(peer).failure);
    }
  }
  return {};
}

void Watchdog::run() {
  pthread_setname_np(pthread_self(), "car-watchdog");
  std::unique_lock lock(mutex_);
  for (uint64_t ticks = 1; !wake_.wait_for(lock, kTick, [&] { return quit_; }); ++ticks) {
    write(page(rank_).ticks, ticks);
    const MessagePeers involved = involvedNow();
    const bool anyGone = markGonePeers(involved);
    if (nccl_ != nullptr) {
      watchNccl(anyGone, involved);
    }
    if (Watchdog* part = part_; part != nullptr && hasFailed()) {
      part->stop(failure_.reason());
    }
  }
}

MessagePeers Watchdog::involvedNow() const {
  Status& own = page(rank_);
  if (read(own.messagesEntered) <= read(own.messagesLeft)) {
    return {};
  }
  const auto both = std::bit_cast<MessagePeers>(read(own.involved));
  // The peer of one half of a call may leave while the other half still waits.
  const auto unlessDone = [&](int peer, int side) {
    const bool seen = peer != MessagePeers::kNone && pages_[peer] && rank_ < kWatchedRanks;
    return seen && read(page(peer).messagesDone[1 - side][rank_]) >= read(own.messageNumbers[side])
               ? MessagePeers::kNone
               : peer;
  };
  const MessagePeers left{unlessDone(both.dst, 0), unlessDone(both.src, 1)};
  return left.areAll() ? both : left;
}

bool Watchdog::markGonePeers(MessagePeers involved) {
  bool found = false;
  for (int peer = 0; roster_ != nullptr && std::cmp_less(peer, pages_.size()); ++peer) {
    if (roster_->isGone(peer) || (peer != rank_ && hasStopped(peer))) {
      found |= involved.has(peer);
      if (peer < kWatchedRanks) {
        std::atomic_ref(page(rank_).gone).fetch_or(uint64_t{1} << peer);
      }
    }
  }
  return found;
}

std::string Watchdog::whoIsLate(uint64_t step, MessagePeers involved) const {
  if (!involved.areAll()) {
    const auto [low, high] = std::minmax(involved.dst, involved.src);
    return low == MessagePeers::kNone || low == high ? concat("rank ", high)
                                                     : concat("rank ", low, " or ", high);
  }
  for (int peer = 0; std::cmp_less(peer, pages_.size()); ++peer) {
    if (pages_[peer] && read(page(peer).ncclEntered) < step) {
      return concat("rank ", peer);
    }
  }
  return "another rank";
}

void Watchdog::watchNccl(bool anyGone, MessagePeers involved) {
  Status& own = page(rank_);
  const uint64_t entered = read(own.ncclEntered);
  const uint64_t position = entered + read(own.ncclProgress) + read(own.messagesEntered);
  const bool inside = entered > read(own.ncclLeft) || !involved.areAll();
  if (!inside || position != position_) {
    position_ = position;
    stalledTicks_ = ticksSinceGone_ = 0;
  }
  if (!inside) {
    return;
  }
  ++stalledTicks_;
  ticksSinceGone_ += anyGone ? 1 : 0;

  std::string reason = nccl_->asyncError();
  if (read(own.stoppedBy) != 0 || !whoHasFailed(involved).empty() ||
      (anyGone && (!reason.empty() || ticksSinceGone_ > ticksIn(kGraceForGonePeer)))) {
    reason = whoIsLost(stalledTicks_ * kTick, involved);
  } else if (stalledTicks_ > ticksIn(timeout_)) {
    reason = concat("rank ", rank_, " timed out after ", timeout_.count(), " s waiting for ",
                    whoIsLate(entered, involved), " in an NCCL call");
  }
  if (!reason.empty() || hasFailed()) {
    stopNccl(reason);
  }
}

}  // namespace car
