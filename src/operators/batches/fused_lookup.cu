// The pooled lookup in one kernel. The lookup is the Source of the all-to-all, and the Epilogue
// takes the means and rounds the sums into their columns.
//
// Each block keeps its first bad index. It leaves that in the result area before the closing
// barrier, and then reads those of all ranks' blocks of its number.

#include "operators/batches/matrix_parts.cuh"
#include "operators/batches/pooled.h"
#include "operators/embedding/bag_frames.cuh"

namespace car {
namespace {

constexpr int kSumsInVector = kVectorBytes / sizeof(float);

class SumSpan : public PartSpan {
 public:
  __device__ SumSpan(const PooledTask& task, const Numbers& lengths, int64_t batch, int rank)
      : PartSpan(task.received, task.runs, rank),
        dtype_(task.receivedType),
        lengths_(lengths),
        batch_(batch) {}

  __device__ __forceinline__ void store(uint32_t index, Vector value) const {
    const Place place = placeOf(index);
    auto sums = std::bit_cast<Packed<float, kSumsInVector>>(value);
    if (place.meanOf != ColumnRun::kSums) {
      const float length = divisorOfMean(lengths_[(place.meanOf * batch_) + place.row]);
      sums = generate<kSumsInVector>([&](int i) { return sums[i] / length; });
    }
    visitFloating(dtype_, [&]<class T>(T /*type*/) {
      as<Packed<T, kSumsInVector>>()[place.offset] = narrowed<T>(
          generate<kSumsInVector>([&](int i) { return static_cast<Accumulator<T>>(sums[i]); }));
    });
  }

 private:
  DType dtype_;
  const Numbers& lengths_;
  int64_t batch_;
};

template <class Wire>
struct LookupFrames {
  __device__ static void prefetch(int /*rank*/, uint32_t /*frame*/) {}

  __device__ __forceinline__ typename Wire::Fragment load(int rank, uint32_t frame) {
    const MatrixPart& part = task.sent.parts[rank];
    const int64_t done = int64_t{frame} * Wire::kElements;
    return pool.load({(int64_t{part.firstRow} * part.rowVectors * kSumsInVector) + done,
                      upTo<Wire::kElements>((int64_t{part.vectors} * kSumsInVector) - done)},
                     checker);
  }

  __device__ __forceinline__ void store(const typename Wire::Fragment& fragment, int rank,
                                        uint32_t frame) const {
    Wire::deliver(fragment, SumSpan(task, lengths, batch, rank), pool.reduction(), frame);
  }

  const PooledTask& task;
  const Numbers& lengths;
  int64_t batch;
  FramePool<Wire> pool;
  IndexChecker checker;
};

// Ends the rounds. A __syncthreads must stand between the last lookup and this.
__device__ __forceinline__ void shareFindings(Step& step, const Finding& own) {
  constexpr int kVectors = sizeof(Finding) / kVectorBytes;
  using Vectors = std::array<Vector, kVectors>;
  const Group& group = step.group();
  const auto placeOf = [&](int rank) {
    return areaIn(group.heapOf(rank), HeapMap::kResult) + (blockIdx.x * kVectors);
  };
  if (step.thread() == 0) {
    const auto vectors = std::bit_cast<Vectors>(own);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      storeRelaxedIf(step.ok(), placeOf(group.rank) + i, vectors[i]);
    }
  }
  closeInputs(step, [&] {
    const int rank = step.thread();
    if (rank >= kWarp) {
      return;
    }
    Vectors vectors{};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] =
          loadRelaxedOr(rank < group.worldSize, placeOf(min(rank, group.worldSize - 1)) + i, {});
    }
    const auto found = std::bit_cast<Finding>(vectors);
    if (__ffs(static_cast<int>(__ballot_sync(~0U, found.isBad != 0 ? 1 : 0))) == rank + 1) {
      reportBadIndex(group, ofOwner(found.badIndex, rank));
    }
  });
}

template <class Wire>
__global__ __launch_bounds__(kMaxThreads, 1) void pooledLookupKernel(
    CAR_PARAMETER Group group, CAR_PARAMETER FramePartition partition,
    CAR_PARAMETER Numbers lengths, int64_t batch, CAR_PARAMETER PooledTask task,
    CAR_PARAMETER BagTask bags) {
  __shared__ alignas(Finding) std::byte room[sizeof(Finding)];
  auto* finding = reinterpret_cast<Finding*>(room);
  if (threadIdx.x == 0) {
    *finding = {};
  }
  LookupFrames<Wire> frames{task, lengths, batch, FramePool<Wire>(bags),
                            IndexChecker(group, finding)};
  pdlWait(group, partition);
  Step step(group);
  allToAllRounds<Wire>(step, task.signature, partition, sentFrames<Wire>(task), frames, frames);
  shareFindings(step, *finding);
  step.finish(poisonOf(task));
}

}  // namespace

void fusedLookup(const Group& group, const PooledTask& task, const BagTask& bags, Numbers lengths,
                 int64_t batch, Stream stream) {
  visitWire<float>(task.codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    using Pool = FramePool<Wire>;
    const FramePartition partition = partitionOf<Wire>(group, task, Pool::kMostWarps);
    launch<pooledLookupKernel<Wire>, kForGroupsWithHeaps, Pool::kMostSharedBytes>(
        Pool::launchFor(partition, group, stream), group, partition, lengths, batch, task, bags);
  });
}

}  // namespace car
