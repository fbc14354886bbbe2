// Bags as a streamed two-shot. When a frame of sums comes back, its warp takes the means and rounds
// them. If the batch is scattered, a slice is a rank's part of it, and the owner keeps what it has
// reduced.

#include "algorithms/streamed.cuh"
#include "operators/embedding/bag_frames.cuh"

namespace car {
namespace {

template <class Wire>
class BagFrames {
 public:
  using Fragment = typename Wire::Fragment;

  __device__ BagFrames(const Group& group, const BagTask& task, const BagChunk& chunk,
                       const FramePartition& partition, uint32_t* digest)
      : group_(group),
        task_(task),
        chunk_(chunk),
        partition_(partition),
        pool_(task),
        checker_(group),
        digest_(digest),
        samples_(chunk.scatter ? task.batch / group.worldSize : 0) {}

  __device__ static Reduction reduction() { return FramePool<Wire>::reduction(); }
  __device__ bool scatters() const { return chunk_.scatter; }
  __device__ static void prefetch(uint32_t /*frame*/) {}

  __device__ __forceinline__ Fragment load(uint32_t frame) {
    const Fragment fragment = pool_.load(rangeOf(frame), checker_);
    checker_.addDigestTo(digest_);
    return fragment;
  }

  __device__ __forceinline__ void storeResult(const Fragment& fragment, uint32_t frame) const {
    finish(frame, [&](const LocalSpan& to) { Wire::deliver(fragment, to, reduction(), 0); });
  }

  __device__ __forceinline__ void storeSum(Wire& sum, uint32_t frame) const {
    finish(frame, [&](const LocalSpan& to) { sum.storeFloats(to); });
  }

 private:
  __device__ SumRange rangeOf(uint32_t frame) const {
    const uint32_t part = chunk_.scatter ? frame / partition_.slice : 0;
    const int64_t inChunk = int64_t{frame - (part * partition_.slice)} * Wire::kElements;
    return {(part * samples_ * task_.width) + chunk_.first + inChunk,
            upTo<Wire::kElements>(chunk_.count - inChunk)};
  }

  // Finishes a frame into the output. `write(to)` must put the frame's sums in `to`.
  template <class Write>
  __device__ __forceinline__ void finish(uint32_t frame, const Write& write) const {
    const SumRange range = rangeOf(frame);
    const int64_t firstSample = group_.rank * samples_;
    const bool done = task_.mode == BagMode::kSum && task_.dtype == DType::kFloat32;
    float* output =
        reinterpret_cast<float*>(task_.output) + range.first - (firstSample * task_.width);
    __syncwarp();
    write(pool_.spanOf(done ? output : pool_.buffer(), range));
    if (!done) {
      pool_.forEachUnit(range, [&](const Unit& unit, bool /*active*/, float* place, int begin,
                                   int end) {
        pool_.finish(unit, loadElements<kUnitColumns>(place, begin, end), begin, end, firstSample);
      });
    }
  }

  const Group& group_;
  const BagTask& task_;
  const BagChunk& chunk_;
  const FramePartition& partition_;
  FramePool<Wire> pool_;
  IndexChecker checker_;
  uint32_t* digest_;
  /// Each rank's part of a scattered batch has this many samples. Without scattering, it is 0.
  int64_t samples_;
};

template <class Wire>
__global__ __launch_bounds__(kMaxThreads, 1) void streamedBagsKernel(
    CAR_PARAMETER Group group, CAR_PARAMETER LookupCall call, CAR_PARAMETER BagChunk chunk,
    CAR_PARAMETER FramePartition partition, CAR_PARAMETER BagTask task) {
  __shared__ uint32_t digest;
  digest = 0;
  BagFrames<Wire> frames(group, task, chunk, partition, &digest);

  pdlWait(group, call, chunk, partition);
  Step step(group);
  streamRounds<Wire>(step, call.signature, partition, frames, frames);
  if (threadIdx.x < kWarp) {
    exchangeChecksums(step, call.tiling, digest, [] {});
  }
  step.finish(poisonOf(call, task.dtype));
}

}  // namespace

int64_t BagChunk::limit(Codec codec, bool scatter, int worldSize) {
  return visitWire<float>(codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    constexpr int64_t kFrames = kChunkBytes / (Plain<float>::kVectors * kVectorBytes);
    static_assert(Wire::kVectors <= Plain<float>::kVectors);
    return kFrames / (scatter ? worldSize : 1) * Wire::kElements;
  });
}

void streamedBags(const Group& group, const LookupCall& call, const BagTask& task,
                  const BagChunk& chunk, Codec codec, Stream stream) {
  visitWire<float>(codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    const auto frames = static_cast<uint32_t>(divideUp<int64_t>(chunk.count, Wire::kElements));
    const FramePartition partition = FramePartition::of<Wire>(
        group, frames * (chunk.scatter ? group.worldSize : 1), FramePool<Wire>::kMostWarps);
    launch<streamedBagsKernel<Wire>, kForGroupsWithHeaps, FramePool<Wire>::kMostSharedBytes>(
        FramePool<Wire>::launchFor(partition, group, stream), group, call, chunk, partition, task);
  });
}

}  // namespace car
