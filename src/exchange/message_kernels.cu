#include "exchange/message_kernels.h"

#include "compute/launch.cuh"
#include "device/header.cuh"
#include "exchange/refusals.h"
#include "format/hash.h"

namespace car {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocks = 512;

__device__ uint64_t mixed(uint64_t state, uint64_t word) {
  return mix(mix(state ^ word, kGoldenRatio), kMixMultiplier);
}

// One thread's view of one end of a message.
class End {
 public:
  __device__ End(Step& step, const Group& group, const MessageEnds& ends)
      : step_(step), group_(group), side_(static_cast<int>(threadIdx.x)), end_(ends.at[side_]) {}

  __device__ bool exists() const { return end_.counts != nullptr; }

  // Both ends post and then look, so at least one sees the other. NCCL may never finish a message
  // whose ends differ, so the comparison must not wait for `close`.
  __device__ void open() const {
    storeRelaxed(&group_.status->messageNumbers[side_], ++end_.counts->messages);
    if (!hasHeaps(group_)) {
      atomicAdd(reinterpret_cast<unsigned long long*>(&group_.state->messageBalance),
                side_ == MessageEnds::kSent ? 1 : ~0ULL);
      if (side_ == MessageEnds::kSent) {
        end_.words[end_.wordCount - 2] = end_.counts->refusals;
        end_.words[end_.wordCount - 1] = seedFor(end_.ours) + (step_.ok() ? 0 : 1);
      }
    } else if (step_.ok()) {
      post();
      fenceInOrder();
      if (const TaggedHeader theirs = look(); theirs.has(tag())) {
        compare(theirs);
      }
    }
  }

  __device__ void close() const {
    if (hasHeaps(group_)) {
      TaggedHeader theirs{};
      const auto arrived = [&] { return (theirs = look()).has(tag()); };
      if (step_.await(arrived, [&] { return end_.peer; })) {
        compare(theirs);
      }
    } else if (side_ == MessageEnds::kReceived &&
               end_.words[end_.wordCount - 1] != seedFor(end_.theirs)) {
      step_.fail(Cause::kOtherMessage, end_.peer);
    } else if (side_ == MessageEnds::kReceived) {
      compareRefusals({end_.words[end_.wordCount - 2]});
    }
    if (loadRelaxed(&group_.state->failed) == 0 && end_.peer < kWatchedRanks) {
      storeRelaxed(&group_.status->messagesDone[side_][end_.peer], end_.counts->messages);
    }
  }

 private:
  __device__ uint64_t seedFor(const Signature& send) const {
    const Signature call = step_.withRefusals(send);
    uint64_t seed = mixed(0, end_.counts->messages);
    for (const uint64_t word : {call.options, call.count, call.refusals}) {
      seed = mixed(seed, word);
    }
    return seed;
  }

  __device__ uint16_t tag() const { return end_.counts->messages; }

  __device__ Header* place(int holder, int author, int authorsSide) const {
    return &controlOf(group_, holder).envelopes[tag() % 2][authorsSide][author];
  }

  // An envelope is a header with the message's tag. Its payload is the channel's refusals.
  __device__ void post() const {
    TaggedHeader::of(step_.withRefusals(end_.ours), end_.counts->refusals, tag())
        .storeIf(true, place(end_.peer, group_.rank, side_));
  }

  __device__ TaggedHeader look() const {
    return TaggedHeader::load(place(group_.rank, end_.peer, 1 - side_));
  }

  __device__ void compare(const TaggedHeader& envelope) const {
    const Signature ours = step_.withRefusals(end_.ours);
    if (const Signature theirs = envelope.call(); !(theirs == step_.withRefusals(end_.theirs))) {
      blame(group_, step_.number(), Cause::kMismatch, end_.peer, ours, theirs);
    } else {
      compareRefusals({envelope.payload()});
    }
  }

  __device__ void compareRefusals(ChannelRefusals theirs) const {
    if (const ChannelRefusals ours{end_.counts->refusals}; !ours.canEqual(theirs)) {
      blame(group_, step_.number(), Cause::kLostMessage, end_.peer, {0, 0, ours.addressed()},
            {0, 0, theirs.addressed()});
    }
  }

  Step& step_;
  const Group& group_;
  int side_;
  const MessageEnd& end_;
};

// A message takes no step. Its failure counts as that of the next step.
__global__ void openMessagesKernel(CAR_PARAMETER Group group, CAR_PARAMETER MessageEnds ends,
                                   MessagePeers involved) {
  Step step(group);
  if (const End end(step, group, ends); end.exists()) {
    end.open();
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    storeRelaxed(&group.status->involved, std::bit_cast<uint64_t>(involved));
    storeRelease(&group.status->messagesEntered, loadRelaxed(&group.status->messagesLeft) + 1);
  }
}

__global__ void closeMessagesKernel(CAR_PARAMETER Group group, CAR_PARAMETER MessageEnds ends) {
  Step step(group);
  if (const End end(step, group, ends); end.exists() && !isAborted(group, step.number())) {
    end.close();
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    storeRelease(&group.status->messagesLeft, loadRelaxed(&group.status->messagesEntered));
  }
}

// Adds a digest of the other words to the last, `factor` times.
__global__ void checksumKernel(uint64_t* words, size_t count, uint64_t factor) {
  __shared__ unsigned long long ofBlock;
  if (threadIdx.x == 0) {
    ofBlock = 0;
  }
  __syncthreads();
  uint64_t sum = 0;
  for (size_t i = threadInGrid(); i < count - 1; i += threadsInGrid()) {
    sum += mixed(mixed(0, i + 1), words[i]);
  }
  atomicAdd(&ofBlock, sum);
  __syncthreads();
  if (threadIdx.x == 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(words + count - 1), ofBlock * factor);
  }
}

void addChecksum(const MessageEnd& end, uint64_t factor, Stream stream) {
  if (end.words != nullptr) {
    launch<checksumKernel>(Launch::covering(static_cast<int64_t>(end.wordCount), kThreads, kThreads,
                                            stream, kMostBlocks),
                           end.words, end.wordCount, factor);
  }
}

}  // namespace

void openMessages(const Group& group, const MessageEnds& ends, MessagePeers involved,
                  Stream stream) {
  launch<openMessagesKernel>({1, 2, stream}, group, ends, involved);
  addChecksum(ends.at[MessageEnds::kSent], 1, stream);
}

void closeMessages(const Group& group, const MessageEnds& ends, Stream stream) {
  addChecksum(ends.at[MessageEnds::kReceived], ~uint64_t{0}, stream);
  launch<closeMessagesKernel>({1, 2, stream}, group, ends);
}

}  // namespace car
