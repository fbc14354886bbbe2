// Every access to memory that another GPU or the host may touch at the same time. All are at system
// scope, and so none is served from a cache that misses a peer's write.
#pragma once

#include "device/vector.cuh"

namespace car {

// The linter does not see that assembly writes through a pointer.
// NOLINTBEGIN(readability-non-const-parameter)

__device__ inline uint64_t loadRelaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline uint64_t loadAcquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void storeRelaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline void storeRelease(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline uint8_t loadRelaxed(const uint8_t* byte) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=r"(value) : "l"(byte) : "memory");
  return value;
}

__device__ inline void storeRelaxed(uint8_t* byte, uint8_t value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(byte), "r"(uint32_t{value}) : "memory");
}

/// Each of the two words is atomic, but the pair is not.
__device__ inline Vector loadRelaxed(const Vector* vector) {
  Vector value;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.low), "=l"(value.high)
               : "l"(vector)
               : "memory");
  return value;
}

__device__ inline Vector loadAcquire(const Vector* vector) {
  Vector value;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.low), "=l"(value.high)
               : "l"(vector)
               : "memory");
  return value;
}

__device__ inline void storeRelaxed(Vector* vector, Vector value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(vector), "l"(value.low),
               "l"(value.high)
               : "memory");
}

// The conditional forms compile to one predicated instruction, where an `if` gives a branch for
// each peer on the path that decides a small message's latency.

__device__ inline Vector loadRelaxedOr(bool wanted, const Vector* vector, Vector otherwise) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(otherwise.low), "+l"(otherwise.high)
      : "l"(vector), "r"(static_cast<int>(wanted))
      : "memory");
  return otherwise;
}

/// This load is for data that is not read again, which the L2 cache then drops first.
__device__ inline Vector loadOnceOr(bool wanted, const Vector* vector, Vector otherwise) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;"
      " @p ld.relaxed.sys.global.L2::cache_hint.v2.u64 {%0, %1}, [%2], %4; }"
      : "+l"(otherwise.low), "+l"(otherwise.high)
      : "l"(vector), "r"(static_cast<int>(wanted)), "l"(evictFirst())
      : "memory");
  return otherwise;
}

__device__ inline void storeRelaxedIf(bool wanted, Vector* vector, Vector value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::
          "l"(vector),
      "l"(value.low), "l"(value.high), "r"(static_cast<int>(wanted))
      : "memory");
}

/// These two access the whole vector atomically. They are only for this GPU's own memory.
__device__ inline Vector loadWhole(const Vector* vector) {
  Vector value;
  asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(value.low), "=l"(value.high)
               : "l"(vector)
               : "memory");
  return value;
}

__device__ inline void storeWhole(Vector* vector, Vector value) {
  asm volatile(
      "{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.sys.global.b128 [%0], v; }" ::"l"(vector),
      "l"(value.low), "l"(value.high)
      : "memory");
}

/// Increments a count in this GPU's own memory, and returns the old one. After `last` comes 0.
__device__ inline uint32_t incrementAcquireRelease(uint32_t* count, uint32_t last) {
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %0;"
               : "+r"(last)
               : "l"(count)
               : "memory");
  return last;
}

__device__ inline void fenceAcquireRelease() {
  asm volatile("fence.acq_rel.sys;" ::: "memory");
}

/// This stronger fence also keeps a store before a later load of another word.
__device__ inline void fenceInOrder() {
  asm volatile("fence.sc.sys;" ::: "memory");
}

// NOLINTEND(readability-non-const-parameter)

}  // namespace car
