// The fused kernels of the pooled exchanges, and their arguments. They count columns in vectors of
// the dtype that travels.
#pragma once

#include "device/workspace.h"
#include "operators/embedding/gpu_tasks.h"

namespace car {

/// Some neighbouring columns of a part, which are neighbours in its matrix too.
struct alignas(int64_t) ColumnRun {
  static constexpr int32_t kSums = -1;

  /// The run ends before this column of the part. Adding `shift` gives a column of the matrix.
  uint32_t end;
  int32_t shift;
  /// A lookup divides these columns by the lengths of this feature's bags.
  int32_t meanOf = kSums;
  int32_t unused = 0;
};

/// The rows and columns of a matrix that go to one rank, or come from it.
struct MatrixPart {
  /// Twice a vector's index, times this, has the vector's row in its upper 64 bits. A real division
  /// would take most of a kernel's time.
  uint64_t inverse;
  uint32_t firstRow;
  uint32_t rowVectors;
  uint32_t vectors;
  /// Most parts have only their last run. The others are among the task's runs.
  uint32_t firstRun;
  uint32_t earlierRuns;
  ColumnRun lastRun;
};

/// A matrix with a part for each rank. Its rows are aligned to a vector.
struct PartedMatrix {
  std::byte* data;
  int64_t rowStride;
  MatrixPart parts[kMaxPeers];
};

struct ColumnRuns {
  static constexpr size_t kCount = 64;

  /// This points to all runs if there are more than `some` holds, and is otherwise null.
  const ColumnRun* many;
  ColumnRun some[kCount];
};

struct PooledTask {
  Signature signature;
  Codec codec;
  DType wireType;
  /// No rank's part has more elements than this.
  uint32_t longest;
  PartedMatrix sent;
  /// This matrix is dense, and a failure poisons it. Only a lookup's may have another dtype than
  /// the wire, and then has an element for each of the wire's.
  PartedMatrix received;
  DType receivedType;
  uint32_t receivedBytes;
  ColumnRuns runs;
};

void fusedPooled(const Group& group, const PooledTask& task, Stream stream);

/// The sent matrix has no data here: it stands for the sums of `bags`. `lengths` are those of this
/// rank's own bags, with `batch` for each feature, and only a mean needs them.
void fusedLookup(const Group& group, const PooledTask& task, const BagTask& bags, Numbers lengths,
                 int64_t batch, Stream stream);

}  // namespace car
