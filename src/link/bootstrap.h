// Set-up over a store: rounds in which every rank hears from every other.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "car/errors.h"
#include "car/store.h"
#include "link/wait.h"

namespace car {

/// A step of set-up did not work, and every rank knows. So they can fall back together.
class Unavailable : public Error {
 public:
  using Error::Error;
};

/// A rank's n-th Bootstrap on a store forms an attempt with its peers' n-th. Latecomers skip an
/// attempt that a peer gave up while it waited for ranks to arrive, so that a retry can succeed.
///
/// The store may also hold what dead processes left, as after a restart by torchrun. Rank 0 never
/// enters an attempt twice, and the others post nothing in an attempt before rank 0 has. So rank 0
/// reads only values of ranks that started with it. A rank that waits in the attempt of a dead rank
/// 0 moves on when the new rank 0 marks that attempt as superseded.
class Bootstrap {
 public:
  Bootstrap(Store& store, int rank, int worldSize, Patience patience);

  int rank() const { return rank_; }
  int worldSize() const { return worldSize_; }
  const Patience& patience() const { return patience_; }

  /// Returns a Bootstrap for some of the ranks. They, and no others, must give the same `name`.
  Bootstrap subgroup(const std::string& name, int rank, int worldSize) const;

  std::vector<std::string> allGather(const std::string& mine);

  /// Runs `step` on every rank. If it throws on any, throws Unavailable on all.
  void together(const std::function<void()>& step);

  /// Throws if a peer has failed. A step of set-up polls this while it waits for its peers.
  void throwIfPeerGaveUp();

  /// Lets later rounds notice a dead rank before the timeout.
  void watch(std::function<bool(int)> isGone) { isGone_ = std::move(isGone); }

  /// Makes the peers' rounds throw.
  void abandon(const std::string& reason) noexcept;

  /// Keeps rank 0, which often hosts the store, until the others have read all they need.
  void finish();

 private:
  bool isUndecided() const;
  bool isOver() const;
  void enterAttemptAfter(int attempt);
  void join(const std::string& mine);
  std::string key(const std::string& name) const;
  void throwIfExpired(Wait& wait, int author);
  std::string await(const std::string& name, int author);
  std::string whoIsMissing(int author);
  void throwIfAbandoned();

  Store& store_;
  int rank_;
  int worldSize_;
  Patience patience_;
  int attempt_ = 0;
  std::string prefix_;
  int round_ = 0;
  bool hasJoined_ = false;
  bool awaitingArrivals_ = false;
  std::function<bool(int)> isGone_;
};

/// Returns the message of what `step` threw, or an empty string. Lets Interrupted through.
std::string errorOf(const std::function<void()>& step);

/// Throws Unavailable with the first of the ranks' errors that is not empty.
void throwFirst(const std::vector<std::string>& errors);

}  // namespace car
