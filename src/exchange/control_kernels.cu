#include "exchange/control_kernels.h"

#include <algorithm>

#include "compute/launch.cuh"
#include "device/header.cuh"
#include "format/hash.h"

namespace car {
namespace {

Launch oneBlock(Stream stream) {
  return {1, kMinThreads, stream};
}

__global__ void setWordKernel(uint64_t* word, uint64_t value) {
  storeRelaxed(word, value);
}

__global__ void postWordsKernel(const uint64_t* from, uint64_t* to, size_t count, uint64_t* flag,
                                uint64_t value) {
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) {
    storeRelaxed(to + i, from[i]);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    storeRelease(flag, value);
  }
}

__global__ void enterNcclKernel(CAR_PARAMETER Group group, Signature signature, CallRecord* calls) {
  Step step(group);
  const Signature ours = step.withRefusals(signature);
  if (hasHeaps(group)) {
    HeaderExchange(step, signature).exchange();
  }
  const bool ok = step.sync();
  if (threadIdx.x == 0) {
    if (calls != nullptr) {
      calls[group.rank] = {ok ? ours : Signature{}, group.state->messageBalance};
    }
    if (ok && !hasHeaps(group)) {
      publish(group.status->histories[0], step.number(), ours);
    }
    storeRelease(&group.status->ncclEntered, step.number());
  }
}

__global__ void compareCallsKernel(CAR_PARAMETER Group group, const CallRecord* calls) {
  Step step(group);
  // If NCCL was aborted, `calls` is not what the peers sent.
  if (isAborted(group, step.number())) {
    return;
  }
  uint64_t underWay = 0;
  for (int peer = 0; peer < group.worldSize; ++peer) {
    step.expect(peer, calls[group.rank].call, calls[peer].call);
    underWay += calls[peer].messageBalance;
  }
  if (underWay != 0) {
    step.fail(Cause::kUnreceived, group.rank);
  }
}

__global__ void compareChecksumsKernel(CAR_PARAMETER Group group, IndexChecksum* checksums,
                                       uint64_t whole, Cause cause) {
  Step step(group);
  if (isAborted(group, step.number())) {
    return;
  }
  uint64_t sum = 0;
  for (int peer = 0; peer < group.worldSize; ++peer) {
    if (checksums[peer].digest != checksums[group.rank].digest) {
      step.fail(Cause::kOtherIndices, peer);
    }
    sum += checksums[peer].term;
  }
  if ((sum & TilingChecksum::kMask) != whole) {
    step.fail(cause, group.rank);
  }
  checksums[group.rank].digest = 0;
}

__global__ void progressKernel(CAR_PARAMETER Group group) {
  storeRelaxed(&group.status->ncclProgress, loadRelaxed(&group.status->ncclProgress) + 1);
}

// Rank r confirms with 2r + 1 times this, so that the sum is the world size squared times this.
__device__ uint64_t confirmationOf(const Step& step, const Signature& signature, uint32_t number) {
  const Signature call = step.withRefusals(signature);
  uint64_t mixed = uint64_t{number} << 48;
  for (const uint64_t word : {step.number(), call.options, call.count, call.refusals}) {
    mixed = mix(mixed ^ word, kGoldenRatio);
  }
  return mixed | 1;
}

__global__ void prepareConfirmationKernel(CAR_PARAMETER Group group, Signature signature,
                                          uint32_t number) {
  const Step step(group);
  const bool failed = isAborted(group, step.number());
  const uint64_t term = confirmationOf(step, signature, number) * ((2 * group.rank) + 1);
  group.state->confirmation = failed ? 0 : term + group.state->messageBalance;
}

__global__ void verifyConfirmationKernel(CAR_PARAMETER Group group, Signature signature,
                                         uint32_t number) {
  Step step(group);
  if (!isAborted(group, step.number()) && number > 0 &&
      group.state->confirmation !=
          confirmationOf(step, signature, number) * group.worldSize * group.worldSize) {
    step.fail(Cause::kUnconfirmed, group.rank);
  }
}

__global__ void adoptFailureKernel(CAR_PARAMETER Group group, const uint64_t* failed,
                                   const Failure* theirs,
                                   CAR_PARAMETER std::array<int, kMaxPeers> members) {
  if (*failed == State::kReported) {
    Failure failure = *theirs;
    failure.step = Step(group).number();
    failure.reporter = members[failure.reporter];
    failure.peer = failure.peer < kMaxPeers ? members[failure.peer] : failure.peer;
    report(group, failure);
  }
}

__global__ void markClosedKernel(CAR_PARAMETER Group group) {
  atomicCAS(reinterpret_cast<unsigned long long*>(&group.state->failed), 0, State::kClosed);
}

__global__ void leaveNcclKernel(CAR_PARAMETER Group group) {
  Step step(group);
  if (threadIdx.x == 0) {
    isAborted(group, step.number());
    storeRelease(&group.status->ncclLeft, step.number());
  }
  step.finish();
}

}  // namespace

void setWord(uint64_t* word, uint64_t value, Stream stream) {
  launch<setWordKernel>({1, 1, stream}, word, value);
}

void postWords(const uint64_t* from, uint64_t* to, size_t count, uint64_t* flag, uint64_t value,
               Stream stream) {
  launch<postWordsKernel>(oneBlock(stream), from, to, count, flag, value);
}

void enterNccl(const Group& group, const Signature& signature, CallRecord* calls, Stream stream) {
  launch<enterNcclKernel>(oneBlock(stream), group, signature, calls);
}

void compareCalls(const Group& group, const CallRecord* calls, Stream stream) {
  launch<compareCallsKernel>({1, 1, stream}, group, calls);
}

void compareChecksums(const Group& group, IndexChecksum* checksums, uint64_t whole, Cause cause,
                      Stream stream) {
  launch<compareChecksumsKernel>({1, 1, stream}, group, checksums, whole, cause);
}

void reportNcclProgress(const Group& group, Stream stream) {
  launch<progressKernel>({1, 1, stream}, group);
}

void prepareConfirmation(const Group& group, const Signature& signature, uint32_t number,
                         Stream stream) {
  launch<prepareConfirmationKernel>({1, 1, stream}, group, signature, number);
}

void verifyConfirmation(const Group& group, const Signature& signature, uint32_t number,
                        Stream stream) {
  launch<verifyConfirmationKernel>({1, 1, stream}, group, signature, number);
}

void adoptFailure(const Group& group, const Group& part, std::span<const int> members,
                  Stream stream) {
  std::array<int, kMaxPeers> ranks{};
  std::ranges::copy(members, ranks.begin());
  launch<adoptFailureKernel>({1, 1, stream}, group, &part.state->failed, &part.status->failure,
                             ranks);
}

void leaveNccl(const Group& group, Stream stream) {
  launch<leaveNcclKernel>(oneBlock(stream), group);
}

void markClosed(const Group& group, Stream stream) {
  launch<markClosedKernel>({1, 1, stream}, group);
}

}  // namespace car
