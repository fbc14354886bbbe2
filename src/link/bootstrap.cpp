#include "link/bootstrap.h"

#include <sstream>
#include <utility>

#include "format/text.h"
#include "link/message.h"
#include "link/posix.h"

namespace car {
namespace {

std::string counterOf(int rank) {
  return concat("car/attempts/", rank);
}

std::string prefixOf(int attempt) {
  return concat("car/", attempt, "/");
}

int64_t numberIn(const std::optional<std::string>& value) {
  int64_t number = 0;
  std::istringstream(value.value_or("0")) >> number;
  return number;
}

int64_t millisecondsOf(std::chrono::system_clock::time_point time) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(time.time_since_epoch()).count();
}

}  // namespace

Bootstrap::Bootstrap(Store& store, int rank, int worldSize, Patience patience)
    : store_(store), rank_(rank), worldSize_(worldSize), patience_(std::move(patience)) {
  auto last = static_cast<int>(numberIn(store.get(counterOf(rank))));
  prefix_ = prefixOf(last);
  // An attempt is left undecided only by a process that died in it.
  if (last > 0 && isUndecided()) {
    if (rank == 0) {
      store.set(prefix_ + "superseded", "yes");
    } else {
      --last;
    }
  }
  try {
    enterAttemptAfter(last);
  } catch (const std::exception& error) {
    abandon(error.what());
    throw;
  }
}

bool Bootstrap::isUndecided() const {
  return !store_.get(key("all")) && !store_.get(prefix_ + "abandoned");
}

// An attempt that began without this rank is over, and so is one that an earlier job gave up.
bool Bootstrap::isOver() const {
  if (store_.get(key("all")) || store_.get(prefix_ + "expired") ||
      store_.get(prefix_ + "superseded")) {
    return true;
  }
  const auto abandonedAt = store_.get(prefix_ + "abandoned-at");
  return abandonedAt && numberIn(abandonedAt) < millisecondsOf(Process::startOfSelf());
}

void Bootstrap::enterAttemptAfter(int attempt) {
  attempt_ = attempt;
  do {
    prefix_ = prefixOf(++attempt_);
  } while (isOver());
  store_.set(counterOf(rank_), std::to_string(attempt_));
}

// Posts this rank's first value, and returns once rank 0 has those of all ranks.
void Bootstrap::join(const std::string& mine) {
  awaitingArrivals_ = true;
  bool posted = false;
  for (Wait wait(patience_); !store_.get(key("all")); wait.pause()) {
    if (store_.get(prefix_ + "superseded")) {
      enterAttemptAfter(attempt_);
      posted = false;
    }
    if (!posted && store_.get(key("0"))) {
      // If this fails, the ranks that are still to come must fail too, and not skip the attempt.
      awaitingArrivals_ = false;
      store_.set(key(std::to_string(rank_)), mine);
      awaitingArrivals_ = posted = true;
    }
    if (const auto reason = store_.get(prefix_ + "abandoned"); reason && !store_.get(key("all"))) {
      throw Error(*reason);
    }
    throwIfExpired(wait, 0);
  }
}

Bootstrap Bootstrap::subgroup(const std::string& name, int rank, int worldSize) const {
  Bootstrap part = *this;
  part.rank_ = rank;
  part.worldSize_ = worldSize;
  part.prefix_ += name + "/";
  part.round_ = 0;
  part.hasJoined_ = true;
  part.isGone_ = nullptr;
  return part;
}

std::string Bootstrap::key(const std::string& name) const {
  return concat(prefix_, round_, "/", name);
}

void Bootstrap::throwIfAbandoned() {
  if (const auto reason = store_.get(prefix_ + "abandoned")) {
    throw Error(*reason);
  }
}

std::string Bootstrap::whoIsMissing(int author) {
  for (int peer = 0; peer < worldSize_; ++peer) {
    if (!store_.get(key(std::to_string(peer)))) {
      return concat("rank ", peer);
    }
  }
  return concat("rank ", author);
}

void Bootstrap::throwIfExpired(Wait& wait, int author) {
  if (wait.expired()) {
    throw Error(concat(
        "timed out after ", patience_.timeout.count(), " s waiting for ", whoIsMissing(author),
        round_ == 0 ? " to join set-up; every rank must take part" : " during set-up"));
  }
}

std::string Bootstrap::await(const std::string& name, int author) {
  awaitingArrivals_ = round_ == 0;
  for (Wait wait(patience_);; wait.pause()) {
    const bool gone = isGone_ && isGone_(author);
    if (auto value = store_.get(key(name))) {
      awaitingArrivals_ = false;
      return *std::move(value);
    }
    throwIfAbandoned();
    if (gone) {
      throw Error(concat("rank ", author, " exited during set-up"));
    }
    throwIfExpired(wait, author);
  }
}

// Rank 0 collects and republishes, so the store's load grows with the ranks, not their square.
std::vector<std::string> Bootstrap::allGather(const std::string& mine) {
  if (rank_ != 0 && !std::exchange(hasJoined_, true)) {
    join(mine);
  } else {
    store_.set(key(std::to_string(rank_)), mine);
  }
  if (rank_ == 0) {
    MessageWriter all;
    for (int peer = 0; peer < worldSize_; ++peer) {
      all.putText(await(std::to_string(peer), peer));
    }
    store_.set(key("all"), all.bytes());
  }
  const std::string all = await("all", 0);
  ++round_;
  std::vector<std::string> values(worldSize_);
  for (MessageReader reader(all); std::string& value : values) {
    value = reader.getText();
  }
  return values;
}

void Bootstrap::together(const std::function<void()>& step) {
  const std::string error = errorOf(step);
  if (!error.empty() && !store_.get(key("gave-up"))) {
    store_.set(key("gave-up"), concat("rank ", rank_, ": ", error));
  }
  const std::string firstCause = key("gave-up");
  for (const std::string& theirs : allGather(error)) {
    if (!theirs.empty()) {
      throw Unavailable(store_.get(firstCause).value_or(theirs));
    }
  }
}

void Bootstrap::throwIfPeerGaveUp() {
  throwIfAbandoned();
  if (const auto reason = store_.get(key("gave-up"))) {
    throw Error(*reason);
  }
  for (int peer = 0; isGone_ && peer < worldSize_; ++peer) {
    if (isGone_(peer)) {
      throw Error(concat("rank ", peer, " exited during set-up"));
    }
  }
}

void Bootstrap::abandon(const std::string& reason) noexcept {
  try {
    if (!store_.get(prefix_ + "abandoned")) {
      if (awaitingArrivals_) {
        store_.set(prefix_ + "expired", "yes");
      }
      store_.set(prefix_ + "abandoned-at",
                 std::to_string(millisecondsOf(std::chrono::system_clock::now())));
      store_.set(prefix_ + "abandoned", concat("rank ", rank_, " gave up: ", reason));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Without the store, the peers have their own errors or their timeout.
  }
}

// Errors are ignored here, since other ranks may have succeeded by now.
void Bootstrap::finish() {
  const auto sayDone = [&] { store_.set(key(std::to_string(rank_)), "done"); };
  if (!errorOf(sayDone).empty()) {
    errorOf(sayDone);
  }
  for (int peer = 1; rank_ == 0 && peer < worldSize_; ++peer) {
    errorOf([&] { await(std::to_string(peer), peer); });
  }
}

std::string errorOf(const std::function<void()>& step) {
  try {
    step();
    return {};
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  }
}

void throwFirst(const std::vector<std::string>& errors) {
  for (size_t rank = 0; rank < errors.size(); ++rank) {
    if (!errors[rank].empty()) {
      throw Unavailable(concat("rank ", rank, ": ", errors[rank]));
    }
  }
}

}  // namespace car
