#include "link/failure.h"

#include "format/text.h"

namespace car {
namespace {

std::string describeMismatch(const Failure& failure) {
  if (failure.theirs.options != 0 && failure.ours.refusals != failure.theirs.refusals) {
    return describeRefusals(failure.reporter, failure.ours.refusals, failure.peer,
                            failure.theirs.refusals);
  }
  return concat("ranks disagree: rank ", failure.reporter, " called ", describe(failure.ours),
                ", rank ", failure.peer, " called ", describe(failure.theirs));
}

}  // namespace

std::string describeRefusals(uint64_t rank, uint64_t ours, uint64_t peer, uint64_t theirs) {
  return concat("ranks disagree on which call this is: rank ", rank, " has had ", ours,
                " refused for bad arguments, rank ", peer, " has had ", theirs);
}

std::string describe(const Failure& failure) {
  const double waited = static_cast<double>(failure.waitedMs) / 1000;
  switch (static_cast<Cause>(failure.cause)) {
    case Cause::kMismatch:
      return describeMismatch(failure);
    case Cause::kTimeout:
      return concat("rank ", failure.reporter, " timed out after ", waited, " s waiting for ",
                    failure.peer == kSomePeer ? "another rank" : concat("rank ", failure.peer));
    case Cause::kGone:
      return concat("rank ", failure.peer, " has exited or closed its communicator, while rank ",
                    failure.reporter, " waited for it for ", waited, " s");
    case Cause::kOtherIndices:
      return concat("ranks disagree: ranks ", failure.reporter, " and ", failure.peer,
                    " passed different indices or offsets to a lookup");
    case Cause::kBadTiling:
      return "the shards of a table leave a gap or overlap; check each rank's row_offset and its "
             "shard's length";
    case Cause::kUnconfirmed:
      return "another rank gave up during this call, or ranks disagree on it; see the other ranks' "
             "errors, or set MYLIB_CHECK=1 to compare their calls";
    case Cause::kOtherSplits:
      return "ranks disagree on an alltoall's splits: one has another size for a peer than that "
             "peer expects";
    case Cause::kOtherMessage:
      return concat("ranks disagree: rank ", failure.peer, " did not send what rank ",
                    failure.reporter,
                    " set out to receive, or gave up meanwhile; check the size and the dtype at "
                    "both ends, and whether either had a call refused");
    case Cause::kUnreceived:
      return "ranks disagree: one sent a message before this collective, and its peer has not "
             "received it; put both ends of a message on the same side of a collective";
    case Cause::kLostMessage:
      return concat("ranks disagree on which call this is: of the earlier messages that went this ",
                    "way between them, rank ", failure.reporter, " has had ", failure.ours.refusals,
                    " refused for bad arguments, rank ", failure.peer, " has had ",
                    failure.theirs.refusals);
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
