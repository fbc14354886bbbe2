// The Source that gathers a token's rows of the experts' outputs, weighs them, and adds them up.
//
// A warp's vectors are of one token, and each lane holds one of that token's choices. The warp
// guesses them before `pdlWait`, since the router has usually ended long before. So it can load the
// chosen rows at once, and learns whether the guess was right while they are on their way.
#pragma once

#include "algorithms/launch_constants.h"
#include "compute/divisor.cuh"
#include "device/thread_range.cuh"
#include "operators/experts/expert_kernels.h"
#include "operators/experts/expert_terms.cuh"

namespace car {

/// The experts must pass `suitWarps`. The whole warp calls each method.
template <class T>
class ExpertWarp {
 public:
  __device__ ExpertWarp(const Group& group, const FlatExperts& experts)
      : group_(group), experts_(experts) {}

  /// All lanes pass the same token. A warp that has no vector at all may pass any.
  __device__ __forceinline__ void guessAt(bool wanted, int64_t token, int64_t vectorInRow) {
    wanted_ = wanted;
    isFirst_ = __shfl_sync(~0U, vectorInRow, 0) == 0;
    hasChoice_ = inAnyLane(wanted) && int64_t{laneInWarp()} < experts_.choices;
    position_ = (token * experts_.choices) + laneInWarp();
    inRowZero_ = reinterpret_cast<const Vector*>(experts_.outputs) + vectorInRow;
    inShared_ = reinterpret_cast<const Vector*>(experts_.shared) +
                (token * (experts_.width / kLanes)) + vectorInRow;
    choose(loadWordOr(hasChoice_, lowerHalfOfRow(), kSkipped));
  }

  __device__ __forceinline__ void start() {
    loadTerms();
    lowerHalf_ = loadWordOr(hasChoice_, lowerHalfOfRow(), kSkipped);
    upperHalf_ = loadWordOr(hasChoice_ && experts_.areRowsWide, lowerHalfOfRow() + 1, row_ >> 31);
    loadWeight();
    shared_ = loadNowIf(wanted_ && experts_.shared != nullptr, inShared_);
  }

  __device__ __forceinline__ Vector finish() {
    Sums sums{};
    if (inAnyLane(lowerHalf_ != row_ || upperHalf_ != row_ >> 31)) [[unlikely]] {
      sums = startAgain();
    }
#pragma unroll 1
    for (int first = 0;; aimAt(first), loadTerms()) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        addTerm(sums, std::bit_cast<float>(__shfl_sync(~0U, weightBits_, first + k)),
                std::bit_cast<Pack>(terms_[k]));
      }
      if (first += kBatch; first >= experts_.choices) {
        return std::bit_cast<Vector>(finished(experts_, sums, std::bit_cast<Pack>(shared_)));
      }
    }
  }

 private:
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  static constexpr int kBatch = fitted::kLoadsInFlight;
  static constexpr int32_t kSkipped = FlatExperts::kSkipped;

  static_assert(kWarp % kBatch == 0);

  using Pack = Packed<T, kLanes>;
  using Sums = Packed<Accumulator<T>, kLanes>;

  __device__ static bool inAnyLane(bool holds) { return __any_sync(~0U, holds ? 1 : 0) != 0; }

  __device__ const int32_t* lowerHalfOfRow() const {
    return static_cast<const int32_t*>(experts_.rows) + (position_ << int{experts_.areRowsWide});
  }

  // A row that is out of range is never chosen, and so looks like a wrong guess.
  __device__ __forceinline__ void choose(int64_t row) {
    row_ = experts_.contains(row) ? static_cast<int32_t>(row) : kSkipped;
    aimAt(0);
  }

  __device__ __forceinline__ void aimAt(int first) {
    const uint64_t stride = static_cast<uint64_t>(experts_.rowStride) / kLanes;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int32_t row = __shfl_sync(~0U, row_, first + k);
      places_[k] = wanted_ && row >= 0 ? inRowZero_ + (row * stride) : nullptr;
    }
  }

  __device__ __forceinline__ void loadTerms() {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      terms_[k] = loadNowIf(places_[k] != nullptr, places_[k]);
    }
  }

  __device__ __forceinline__ void loadWeight() {
    weightBits_ = loadWordOr(row_ >= 0, experts_.weights + position_, 0);
  }

  // Returns the sums to begin with.
  __device__ __forceinline__ Sums startAgain() {
    const int64_t row = hasChoice_ ? experts_.rowAt(position_) : int64_t{kSkipped};
    choose(row);
    loadTerms();
    loadWeight();
    const uint32_t bad = __ballot_sync(~0U, row != row_ ? 1 : 0);
    return bad == 0 ? Sums{}
                    : spoiled<Accumulator<T>, kLanes>(
                          group_, experts_, position_,
                          isFirst_ && (bad & -bad) == uint32_t{1} << laneInWarp());
  }

  const Group& group_;
  const FlatExperts& experts_;
  bool wanted_ = false;
  /// Whether the warp has the start of its token.
  bool isFirst_ = false;
  const Vector* inRowZero_ = nullptr;
  const Vector* inShared_ = nullptr;
  const Vector* places_[kBatch]{};
  Vector terms_[kBatch]{};
  Vector shared_{};

  /// These are of the lane's choice. The halves are those of its row as an int64.
  bool hasChoice_ = false;
  int64_t position_ = 0;
  int32_t row_ = kSkipped;
  int32_t lowerHalf_ = 0;
  int32_t upperHalf_ = 0;
  int32_t weightBits_ = 0;
};

struct ExpertArgs {
  static ExpertArgs of(const FlatExperts& experts) {
    // The division is exact, since a kernel has a thread for each vector.
    static_assert(kMaxBlocks * kMaxThreads <= 1 << 16);
    const uint32_t vectors = vectorsInRow(experts);
    return {experts, vectors, Divisor<uint64_t>(vectors)};
  }

  FlatExperts experts;
  uint32_t vectors;
  Divisor<uint64_t> byRow;
};

template <class T>
  requires(sizeof(T) == 2)
class CombinedExperts : public ExpertWarp<T> {
 public:
  using Args = ExpertArgs;

  static constexpr bool kIsPhased = true;

  __device__ CombinedExperts(const Group& group, const FusedTask& /*task*/, const Args& args)
      : ExpertWarp<T>(group, args.experts), args_(args) {}

  __device__ __forceinline__ void guess(bool wanted, uint32_t index) {
    const uint32_t token = args_.byRow.divide(__shfl_sync(~0U, index, 0));
    this->guessAt(wanted, token, index - (token * args_.vectors));
  }

 private:
  const Args& args_;
};

}  // namespace car
