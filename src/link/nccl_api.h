// The part of NCCL's C interface that is used here. It is declared here, and found at run time, so
// that a build needs no NCCL and a process holds one copy.
#pragma once

#include <climits>
#include <cstddef>

#include "car/types.h"

namespace car::nccl {

using Comm = struct Opaque*;
using Window = struct OpaqueWindow*;
using Result = int;

inline constexpr Result kSuccess = 0;
inline constexpr Result kInProgress = 7;
inline constexpr int kByteType = 1;
inline constexpr int kSymmetricWindow = 1;

struct UniqueId {
  char bytes[128];
};

/// ncclConfig_t as NCCL 2.18 has it. Later releases give the fields that they added their defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21800;
  int blocking = 0;
  int cgaClusterSize = INT_MIN;
  int minCtas = INT_MIN;
  int maxCtas = INT_MIN;
  const char* netName = nullptr;
  int splitShare = INT_MIN;
};

struct Api {
  Result (*getVersion)(int*);
  Result (*getUniqueId)(UniqueId*);
  Result (*commInitRankConfig)(Comm*, int, UniqueId, int, Config*);
  Result (*commGetAsyncError)(Comm, Result*);
  Result (*commAbort)(Comm);
  Result (*commDestroy)(Comm);
  const char* (*getErrorString)(Result);
  const char* (*getLastError)(Comm);
  Result (*groupStart)();
  Result (*groupEnd)();
  Result (*allReduce)(const void*, void*, size_t, int, int, Comm, Stream);
  Result (*allGather)(const void*, void*, size_t, int, Comm, Stream);
  Result (*reduceScatter)(const void*, void*, size_t, int, int, Comm, Stream);
  Result (*broadcast)(const void*, void*, size_t, int, int, Comm, Stream);
  Result (*send)(const void*, size_t, int, int, Comm, Stream);
  Result (*recv)(void*, size_t, int, int, Comm, Stream);
  /// These are null in releases that lack them.
  Result (*memAlloc)(void**, size_t);
  Result (*memFree)(void*);
  Result (*commWindowRegister)(Comm, void*, size_t, Window*, int);
};

/// Uses the NCCL that the process has. Otherwise loads one if `mayLoad`, or throws Error.
Api findApi(bool mayLoad);

int typeOf(DType dtype);
int opOf(ReduceOp op);

}  // namespace car::nccl
