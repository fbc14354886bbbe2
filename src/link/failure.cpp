#include "link/failure.h"

#include "format/text.h"

namespace car {
namespace {

std::string describeMismatch(const Failure& failure) {
  if (failure.theirs.options != 0 && failure.ours.refusals != failure.theirs.refusals) {
    return concat("ranks disagree on which call this is: rank ", failure.reporter, " has had ",
                  failure.ours.refusals, " refused for bad arguments, rank ", failure.peer,
                  " has had ", failure.theirs.refusals);
  }
  return concat("ranks disagree: rank ", failure.reporter, " called ", describe(failure.ours),
                ", rank ", failure.peer, " called ", describe(failure.theirs));
}

}  // namespace

std::string describe(const Failure& failure) {
  switch (static_cast<Cause>(failure.cause)) {
    case Cause::kMismatch:
      return describeMismatch(failure);
    case Cause::kTimeout:
      return concat("rank ", failure.reporter, " timed out after ",
                    static_cast<double>(failure.timeoutMs) / 1000, " s waiting for rank ",
                    failure.peer);
    case Cause::kGone:
      return concat("rank ", failure.peer, " has exited or closed its communicator, while rank ",
                    failure.reporter, " waited for it");
    case Cause::kStopped:
      break;
  }
  return concat("rank ", failure.peer, " was interrupted or cancelled");
}

void FailureLatch::set(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!isSet()) {
    reason_ = reason;
    set_.store(true, std::memory_order_release);
  }
}

}  // namespace car
