// The small kernels of the protocol, which move no user data. Each function queues one.
#pragma once

#include <span>

#include "device/workspace.h"

namespace car {

void setWord(uint64_t* word, uint64_t value, Stream stream);

/// Copies words to the host, and then releases `value` in `flag`.
void postWords(const uint64_t* from, uint64_t* to, size_t count, uint64_t* flag, uint64_t value,
               Stream stream);

/// Opens a step that NCCL carries. With heaps, it compares the ranks' calls. It also leaves this
/// rank's call at `calls[rank]`, unless `calls` is null, as it is with heaps.
void enterNccl(const Group& group, const Signature& signature, CallRecord* calls, Stream stream);

/// Compares the calls, once NCCL has gathered them. A message that is still under way fails the
/// step too: NCCL has no tags, and would hand it to the step.
void compareCalls(const Group& group, const CallRecord* calls, Stream stream);

/// Compares each rank's IndexChecksum, and clears this rank's digest. Terms that do not add up to
/// `whole` fail the step with `cause`.
void compareChecksums(const Group& group, IndexChecksum* checksums, uint64_t whole, Cause cause,
                      Stream stream);

/// Restarts the deadline of the open step.
void reportNcclProgress(const Group& group, Stream stream);

/// Sets State::confirmation to this rank's term of confirmation `number`, or to 0 after a failure.
void prepareConfirmation(const Group& group, const Signature& signature, uint32_t number,
                         Stream stream);

/// Fails the step if NCCL's work so far was cut short, or if the confirmation is not the sum of all
/// terms, as when a message is under way. A `number` of 0 means that there is no confirmation.
void verifyConfirmation(const Group& group, const Signature& signature, uint32_t number,
                        Stream stream);

/// Fails the open step if the subgroup `part` has failed. `members` maps its ranks to `group`'s.
void adoptFailure(const Group& group, const Group& part, std::span<const int> members,
                  Stream stream);

/// Ends the step, and fails it if NCCL's work on it was cut short.
void leaveNccl(const Group& group, Stream stream);

/// Fails all later steps.
void markClosed(const Group& group, Stream stream);

}  // namespace car
