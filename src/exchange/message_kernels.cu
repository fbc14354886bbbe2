#include "exchange/message_kernels.h"

#include <algorithm>

#include "exchange/refusals.h"
#include "exchange/step.cuh"

namespace car {
namespace {

constexpr size_t kSealThreads = 256;
constexpr size_t kMostSealBlocks = 512;

__device__ uint64_t mixed(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15ULL;
  state = (state ^ (state >> 32)) * 0xd6e8feb86659fd93ULL;
  return state ^ (state >> 32);
}

// One thread's view of one end of a message.
class End {
 public:
  __device__ End(Step& step, const Group& group, const MessageEnds& ends)
      : step_(step), group_(group), side_(static_cast<int>(threadIdx.x)), end_(ends.at[side_]) {}

  __device__ bool exists() const { return end_.counts != nullptr; }

  // Of two ends that post and then look, one at least sees the other. NCCL may never finish a
  // message whose ends differ, so that must not wait for `close`.
  __device__ void open() const {
    storeRelaxed(&group_.status->messageNumbers[side_], ++end_.counts->messages);
    if (!hasHeaps(group_)) {
      atomicAdd(reinterpret_cast<unsigned long long*>(&group_.state->messageBalance),
                side_ == MessageEnds::kSent ? 1 : ~0ULL);
      if (side_ == MessageEnds::kSent) {
        end_.words[end_.wordCount - 1] = seedFor(end_.ours) + (step_.ok() ? 0 : 1);
      }
    } else if (step_.ok()) {
      post();
      fenceInOrder();
      if (const Envelope theirs = look(); isCurrent(theirs)) {
        compare(theirs);
      }
    }
  }

  __device__ void close() const {
    if (hasHeaps(group_)) {
      Envelope theirs{};
      const auto arrived = [&] {
        theirs = look();
        return isCurrent(theirs);
      };
      if (step_.await(arrived, [&] { return end_.peer; })) {
        compare(theirs);
      }
    } else if (side_ == MessageEnds::kReceived &&
               end_.words[end_.wordCount - 1] != seedFor(end_.theirs)) {
      step_.fail(Cause::kOtherMessage, end_.peer);
    }
    if (loadRelaxed(&group_.state->failed) == 0 && end_.peer < kWatchedRanks) {
      storeRelaxed(&group_.status->messagesDone[side_][end_.peer], end_.counts->messages);
    }
  }

 private:
  // The options, the count, and the two counts of refusals, each above the message's tag.
  using Envelope = Run<Vector, 2>;

  __device__ uint64_t seedFor(const Signature& send) const {
    const Signature call = step_.signedWithRefusals(send);
    uint64_t seed = mixed(0, end_.counts->messages);
    for (const uint64_t word : {call.options, call.count, call.refusals, refusals().addressed()}) {
      seed = mixed(seed, word);
    }
    return seed;
  }

  __device__ ChannelRefusals refusals() const { return {end_.counts->refusals}; }

  __device__ uint16_t tag() const { return end_.counts->messages; }

  __device__ Vector* place(int holder, int author, int authorsSide) const {
    return reinterpret_cast<Vector*>(
        &controlOf(group_, holder).envelopes[tag() % 2][authorsSide][author]);
  }

  __device__ void post() const {
    const auto tagged = [&](uint64_t payload) { return payload << kTagBits | tag(); };
    const Signature call = step_.signedWithRefusals(end_.ours);
    Vector* envelope = place(end_.peer, group_.rank, side_);
    storeRelaxed(envelope, {tagged(call.options), tagged(call.count)});
    storeRelaxed(envelope + 1, {tagged(call.refusals), tagged(end_.counts->refusals)});
  }

  __device__ Envelope look() const {
    const Vector* envelope = place(group_.rank, end_.peer, 1 - side_);
    return {{loadRelaxed(envelope), loadRelaxed(envelope + 1)}};
  }

  __device__ bool isCurrent(const Envelope& envelope) const {
    const auto differs = [&](Vector words) { return (words.low ^ tag()) | (words.high ^ tag()); };
    return static_cast<uint16_t>(differs(envelope[0]) | differs(envelope[1])) == 0;
  }

  __device__ void compare(const Envelope& envelope) const {
    Signature ours = step_.signedWithRefusals(end_.ours);
    Signature theirs{envelope[0].low >> kTagBits, envelope[0].high >> kTagBits,
                     envelope[1].low >> kTagBits};
    const ChannelRefusals theirRefusals{envelope[1].high >> kTagBits};
    if (!(theirs == Signature{end_.theirs.options, end_.theirs.count, ours.refusals})) {
      blame(group_, step_.number(), Cause::kMismatch, end_.peer, 0, ours, theirs);
    } else if (!refusals().canEqual(theirRefusals)) {
      ours.refusals = refusals().addressed();
      theirs.refusals = theirRefusals.addressed();
      blame(group_, step_.number(), Cause::kLostMessage, end_.peer, 0, ours, theirs);
    }
  }

  Step& step_;
  const Group& group_;
  int side_;
  const MessageEnd& end_;
};

// A message takes no step. Its failure counts as that of the next one.
__global__ void openMessagesKernel(const __grid_constant__ Group group,
                                   const __grid_constant__ MessageEnds ends, Involved involved) {
  Step step(group);
  if (const End end(step, group, ends); end.exists()) {
    end.open();
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    storeRelaxed(&group.status->involved, bitCast<uint64_t>(involved));
    storeRelease(&group.status->messagesEntered, loadRelaxed(&group.status->messagesLeft) + 1);
  }
}

__global__ void closeMessagesKernel(const __grid_constant__ Group group,
                                    const __grid_constant__ MessageEnds ends) {
  Step step(group);
  if (const End end(step, group, ends); end.exists() && !isCalledOff(group, step.number())) {
    end.close();
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    storeRelease(&group.status->messagesLeft, loadRelaxed(&group.status->messagesEntered));
  }
}

// Adds a digest of the other words to the last, `factor` times.
__global__ void sealKernel(uint64_t* words, size_t count, uint64_t factor) {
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

void addDigest(const MessageEnd& end, uint64_t factor, Stream stream) {
  if (end.words != nullptr) {
    const size_t blocks = std::min(divideUp(end.wordCount, kSealThreads), kMostSealBlocks);
    launch(sealKernel, {static_cast<unsigned>(blocks), kSealThreads, stream}, end.words,
           end.wordCount, factor);
  }
}

}  // namespace

void openMessages(const Group& group, const MessageEnds& ends, Involved involved, Stream stream) {
  launch(openMessagesKernel, {1, 2, stream}, group, ends, involved);
  addDigest(ends.at[MessageEnds::kSent], 1, stream);
}

void closeMessages(const Group& group, const MessageEnds& ends, Stream stream) {
  addDigest(ends.at[MessageEnds::kReceived], ~uint64_t{0}, stream);
  launch(closeMessagesKernel, {1, 2, stream}, group, ends);
}

void loadMessageKernels() {
  preload(openMessagesKernel);
  preload(closeMessagesKernel);
  preload(sealKernel);
}

}  // namespace car
