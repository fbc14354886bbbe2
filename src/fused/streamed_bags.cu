// Bags as a streamed two-shot. A warp pools a frame of the sums into shared memory, and sends it
// from there. When the frame comes back, the warp takes its means and rounds it. If the batch is
// scattered, a slice is a rank's part of it, and the owner keeps what it has reduced.

#include "compute/pooling.cuh"
#include "exchange/inspection.cuh"
#include "fused/lookup_kernels.h"
#include "fused/streamed.cuh"

namespace car {
namespace {

// Each warp has one.
template <class Wire>
struct alignas(kVectorBytes) Room {
  float frame[Wire::kElements];
  WarpPicks picks;
};

template <class Wire>
class BagEnds {
 public:
  using Parcel = typename Wire::Parcel;

  __device__ BagEnds(const Group& group, const BagTask& task, const BagChunk& chunk,
                     const Cuts& cuts, uint32_t* digest)
      : group_(group),
        task_(task),
        chunk_(chunk),
        cuts_(cuts),
        pool_(task),
        inspector_(group),
        digest_(digest),
        samples_(chunk.scatter ? task.batch / group.worldSize : 0) {}

  __device__ static Reduction reduction() { return {DType::kFloat32, ReduceOp::kSum, {}}; }
  __device__ bool scatters() const { return chunk_.scatter; }
  __device__ static void expect(uint32_t /*frame*/) {}

  __device__ __forceinline__ Parcel send(uint32_t frame) {
    const Range range = rangeOf(frame);
    forEachUnit(range, [&](const Unit& unit, bool active, float* place, int begin, int end) {
      storeElements(place, pool_.sum<float>(unit, active, room().picks, inspector_), begin, end);
    });
    inspector_.addDigestTo(digest_);
    return Wire::send(spanOf(buffer(), range), reduction(), 0);
  }

  __device__ __forceinline__ void deliver(const Parcel& parcel, uint32_t frame) const {
    finish(frame, [&](const LocalSpan& to) { Wire::deliver(parcel, to, reduction(), 0); });
  }

  __device__ __forceinline__ void keep(Wire& sum, uint32_t frame) const {
    finish(frame, [&](const LocalSpan& to) { sum.storeFloats(to); });
  }

 private:
  // In the elements of the whole batch's sums.
  struct Range {
    int64_t first;
    int count;
  };

  __device__ Range rangeOf(uint32_t frame) const {
    const uint32_t part = chunk_.scatter ? frame / cuts_.slice : 0;
    const int64_t inChunk = int64_t{frame - (part * cuts_.slice)} * Wire::kElements;
    return {(part * samples_ * task_.width) + chunk_.first + inChunk,
            upTo<Wire::kElements>(chunk_.count - inChunk)};
  }

  __device__ static Room<Wire>& room() {
    extern __shared__ Vector rooms[];  // NOLINT(readability-redundant-declaration)
    return reinterpret_cast<Room<Wire>*>(rooms)[threadIdx.x / kWarp];
  }

  __device__ static float* buffer() { return room().frame; }

  __device__ static LocalSpan spanOf(float* data, const Range& range) {
    return {reinterpret_cast<std::byte*>(data), static_cast<uint32_t>(range.count * sizeof(float))};
  }

  // The whole warp calls `body(unit, whether there is one, its place in the buffer, which of its
  // columns are in the range)`.
  template <class Body>
  __device__ __forceinline__ void forEachUnit(const Range& range, const Body& body) const {
    const int64_t last = pool_.unitWith(range.first + range.count - 1);
    __syncwarp();
    for (int64_t first = pool_.unitWith(range.first); first <= last; first += kWarp) {
      const bool active = first + laneInWarp() <= last;
      const Unit unit = pool_.unitBySample(active ? first + laneInWarp() : last);
      const auto at = static_cast<int>(pool_.firstElementOf(unit) - range.first);
      body(unit, active, buffer() + at, -at, active ? min(unit.columns(), range.count - at) : 0);
    }
    __syncwarp();
  }

  // `write` puts the frame's sums where it is told to.
  template <class Write>
  __device__ __forceinline__ void finish(uint32_t frame, const Write& write) const {
    const Range range = rangeOf(frame);
    const int64_t firstSample = group_.rank * samples_;
    const bool done = task_.mode == BagMode::kSum && task_.dtype == DType::kFloat32;
    float* output =
        reinterpret_cast<float*>(task_.output) + range.first - (firstSample * task_.width);
    __syncwarp();
    write(spanOf(done ? output : buffer(), range));
    if (!done) {
      forEachUnit(range, [&](const Unit& unit, bool /*active*/, float* place, int begin, int end) {
        pool_.finish(unit, loadElements<kUnitColumns>(place, begin, end), begin, end, firstSample);
      });
    }
  }

  const Group& group_;
  const BagTask& task_;
  const BagChunk& chunk_;
  const Cuts& cuts_;
  Pool pool_;
  Inspector inspector_;
  uint32_t* digest_;
  /// In each rank's part of a scattered batch, or 0.
  int64_t samples_;
};

template <class Wire>
__global__ __launch_bounds__(kMaxThreads,
                             1) void streamedBagsKernel(const __grid_constant__ Group group,
                                                        const __grid_constant__ LookupCall call,
                                                        const __grid_constant__ BagChunk chunk,
                                                        const __grid_constant__ Cuts cuts,
                                                        const __grid_constant__ BagTask task) {
  __shared__ uint32_t digest;
  digest = 0;
  BagEnds<Wire> ends(group, task, chunk, cuts, &digest);

  awaitEarlierKernels(group, call, chunk, cuts);
  Step step(group);
  streamRounds<Wire>(step, group, call.signature, cuts, ends);
  if (threadIdx.x < kWarp) {
    const Testimony testimony(step, group, call.tiling, digest);
    testimony.send();
    testimony.compare();
  }
  step.finish({call.output.data, static_cast<uint32_t>(call.output.bytes)}, task.dtype);
}

template <class Visitor>
decltype(auto) visitFloatWire(Codec codec, const Visitor& visitor) {
  if (codec == Codec::kNone) {
    return visitor(std::type_identity<Plain<float>>{});
  }
  return visit(codec, [&]<class Block>(std::type_identity<Block> /*type*/) {
    return visitor(std::type_identity<Coded<Block>>{});
  });
}

// As many as have room on every GPU, beside the tables and a codec's own shared memory.
template <class Wire>
constexpr uint32_t maxWarps() {
  constexpr size_t kLeft = (97 * kKiB) - sizeof(SomeTables) - Wire::kSharedBytes;
  return smaller<uint32_t>(kLeft / sizeof(Room<Wire>), kMaxWarps);
}

}  // namespace

int64_t BagChunk::limit(Codec codec, bool scatter, int worldSize) {
  return visitFloatWire(codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    constexpr int64_t kFrames = kChunkBytes / (Plain<float>::kVectors * kVectorBytes);
    static_assert(Wire::kVectors <= Plain<float>::kVectors);
    return kFrames / (scatter ? worldSize : 1) * Wire::kElements;
  });
}

void streamedBags(const Group& group, const LookupCall& call, const BagTask& task,
                  const BagChunk& chunk, Codec codec, Stream stream) {
  visitFloatWire(codec, [&]<class Wire>(std::type_identity<Wire> /*type*/) {
    const auto frames = static_cast<uint32_t>(divideUp<int64_t>(chunk.count, Wire::kElements));
    const Cuts cuts =
        Cuts::of<Wire>(group, frames * (chunk.scatter ? group.worldSize : 1), maxWarps<Wire>());
    Launch how = cuts.launch(group, stream);
    how.sharedBytes = cuts.warps * sizeof(Room<Wire>);
    launch(streamedBagsKernel<Wire>, how, group, call, chunk, cuts, task);
  });
}

void loadStreamedBags() {
  const auto load = []<class Wire>(std::type_identity<Wire> /*type*/) {
    preload(streamedBagsKernel<Wire>, maxWarps<Wire>() * sizeof(Room<Wire>));
  };
  visitFloatWire(Codec::kNone, load);
  for (const Codec codec : kCodecs) {
    visitFloatWire(codec, load);
  }
}

}  // namespace car
