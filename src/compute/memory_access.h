// Temporary memory and reads from the device, for a call that is made of many steps.
#pragma once

#include <functional>
#include <memory>

#include "compute/compute.h"

namespace car {

/// Temporary memory, aligned to a vector. On a GPU it may be freed once its last use is queued.
using Borrowed = std::shared_ptr<std::byte>;

inline Borrowed borrowOnHost(size_t bytes) {
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

struct MemoryAccess {
  std::function<Borrowed(size_t bytes)> borrow;
  /// Copies a few words to the host, once the steps so far are done. Throws Error if they failed.
  std::function<void(void* to, const std::byte* from, size_t bytes)> read;
};

/// Local buffers of `bytes` each: for tensors that cannot be used where they are, and for codes.
struct Scratch {
  static constexpr size_t kBuffers = 3;

  static Scratch in(std::byte* memory, size_t bytes) {
    return {memory, memory + bytes, memory + (2 * bytes), bytes};
  }

  std::byte* data;
  std::byte* bias;
  std::byte* codes;
  size_t bytes;
};

/// Returns a tensor's elements in logical order, as a copy unless it is flat and has `alignment`.
inline Borrowed flattened(const Layout& tensor, Compute& compute, const MemoryAccess& memory,
                          size_t alignment = 1) {
  if (tensor.isFlat(alignment)) {
    return {Borrowed(), tensor.data};
  }
  Borrowed copy = memory.borrow(tensor.bytes());
  compute.pack(tensor, 0, tensor.count, copy.get());
  return copy;
}

}  // namespace car
