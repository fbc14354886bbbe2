// The part of cuBLASLt's C interface that we use. Like NCCL's, it is found at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "car/types.h"

namespace car::blas {

/// An Object is the library's handle, or any descriptor.
using Object = struct Opaque*;
using Status = int;

inline constexpr Status kSuccess = 0;

// These values come from cudaDataType_t and cublasComputeType_t.
inline constexpr int kFloat8 = 28;
inline constexpr int kComputeInFloat32 = 68;
inline constexpr int kComputeInFloat64 = 70;

// These are attributes of a matmul descriptor.
inline constexpr int kTransposeA = 3;
inline constexpr int kTransposeB = 4;
inline constexpr int kMultiprocessors = 15;
inline constexpr int kScaleA = 17;
inline constexpr int kScaleB = 18;
inline constexpr int kScaleModeA = 31;
inline constexpr int kScaleModeB = 32;
inline constexpr int32_t kScaleForEachRow = 3;

// These are attributes of a preference. The alignments of B, C and D follow that of A.
inline constexpr int kWorkspaceBytes = 1;
inline constexpr int kReductions = 3;
inline constexpr int kAlignmentA = 5;
inline constexpr uint32_t kReduceInComputeType = 2;

// This attribute of an algorithm has these values for up to two blocks: auto, 1x1, 2x1 and 1x2.
inline constexpr int kClusterShape = 8;
inline constexpr uint16_t kSmallClusters[] = {0, 2, 3, 5};

struct Algorithm {
  uint64_t words[8];
};

struct Suggestion {
  Algorithm algorithm;
  size_t workspaceBytes;
  Status status;
  float waves;
  int reserved[4];
};

using Destroy = Status (*)(Object);
using SetAttribute = Status (*)(Object, int, const void*, size_t);

struct Api {
  Status (*create)(Object*);
  const char* (*getStatusString)(Status);
  Status (*productCreate)(Object*, int computeType, int scaleType);
  Destroy productDestroy;
  SetAttribute productSet;
  Status (*layoutCreate)(Object*, int type, uint64_t rows, uint64_t columns, int64_t leading);
  Destroy layoutDestroy;
  Status (*preferenceCreate)(Object*);
  Destroy preferenceDestroy;
  SetAttribute preferenceSet;
  Status (*suggest)(Object handle, Object product, Object a, Object b, Object c, Object d,
                    Object preference, int wanted, Suggestion*, int* found);
  Status (*algorithmGet)(const Algorithm*, int attribute, void*, size_t, size_t* written);
  Status (*multiply)(Object handle, Object product, const void* alpha, const void* a, Object,
                     const void* b, Object, const void* beta, const void* c, Object, void* d,
                     Object, const Algorithm*, void* workspace, size_t workspaceBytes, Stream);
};

/// Uses the cuBLASLt that the process has, or else loads one. Throws Error if there is none.
const Api& api();

int typeOf(DType dtype);

}  // namespace car::blas
