// Reads and writes a rank's part of a matrix as a sequence of vectors, as a wire does a LocalSpan.
#pragma once

#include "algorithms/all_to_all.cuh"
#include "operators/batches/pooled_kernels.h"

namespace car {

/// Returns the vectors of a matrix that one frame holds.
template <class Wire>
CAR_INLINE uint32_t vectorsInFrame(DType dtype) {
  constexpr bool kIsPlain = std::is_same_v<Wire, Plain<float>>;
  return kIsPlain ? Wire::kVectors : Wire::kElements * elementBytes(dtype) / kVectorBytes;
}

template <class Wire>
CAR_INLINE uint32_t framesOf(uint32_t vectors, DType dtype) {
  return divideUp(vectors, vectorsInFrame<Wire>(dtype));
}

template <class Wire>
FramePartition partitionOf(const Group& group, const PooledTask& task,
                           uint32_t maxWarps = kMaxWarps) {
  const auto vectors =
      static_cast<uint32_t>(task.longest * elementBytes(task.wireType) / kVectorBytes);
  return allToAllPartition<Wire>(group, framesOf<Wire>(vectors, task.wireType), maxWarps);
}

/// Returns what this thread passes to `allToAllRounds`.
template <class Wire>
__device__ uint32_t sentFrames(const PooledTask& task) {
  return threadIdx.x < kMaxPeers
             ? framesOf<Wire>(task.sent.parts[threadIdx.x].vectors, task.wireType)
             : 0;
}

__device__ inline FillOutput poisonOf(const PooledTask& task) {
  return {{task.received.data, task.receivedBytes}, task.receivedType};
}

class PartSpan {
 public:
  __device__ PartSpan(const PartedMatrix& matrix, const ColumnRuns& runs, int rank)
      : matrix_(matrix),
        part_(matrix.parts[rank]),
        runs_((runs.many != nullptr ? runs.many : runs.some) + part_.firstRun) {}

  __device__ uint32_t vectors() const { return part_.vectors; }

  /// Vectors beyond the end are zeros.
  template <int kCount>
  __device__ __forceinline__ std::array<Vector, kCount> loadRun(uint32_t first,
                                                                uint32_t stride) const {
    std::array<Vector, kCount> run;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const uint32_t index = first + (k * stride);
      run[k] = loadNowIf(index < vectors(), as<Vector>() + placeOf(index).offset);
    }
    return run;
  }

  __device__ __forceinline__ void prefetch(uint32_t index) const {
    if (index < vectors()) {
      prefetchLine(reinterpret_cast<const std::byte*>(as<Vector>() + placeOf(index).offset));
    }
  }

  __device__ __forceinline__ void store(uint32_t index, Vector value) const {
    as<Vector>()[placeOf(index).offset] = value;
  }

 protected:
  struct Place {
    int64_t offset;
    uint32_t row;
    int32_t meanOf;
  };

  __device__ __forceinline__ Place placeOf(uint32_t index) const {
    const auto row = static_cast<uint32_t>(__umul64hi(uint64_t{2} * index, part_.inverse));
    const uint32_t column = index - (row * part_.rowVectors);
    ColumnRun run = part_.lastRun;
    if (part_.earlierRuns > 0) [[unlikely]] {
      const uint32_t before =
          countWhile(part_.earlierRuns, [&](uint32_t i) { return runs_[i].end <= column; });
      run = before < part_.earlierRuns ? runs_[before] : run;
    }
    return {((part_.firstRow + row) * matrix_.rowStride) + column + run.shift, row, run.meanOf};
  }

  template <class T>
  __device__ T* as() const {
    return reinterpret_cast<T*>(matrix_.data);
  }

 private:
  const PartedMatrix& matrix_;
  MatrixPart part_;
  const ColumnRun* runs_;
};

}  // namespace car
