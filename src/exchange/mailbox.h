// Brings words from the GPU to the host. Unlike a copy it never blocks, so waits are interruptible.
#pragma once

#include "link/cuda_memory.h"

namespace car {

class Mailbox {
 public:
  Mailbox() = default;
  Mailbox(const Gpu& gpu, size_t bytes);

  /// Queues the copy. `from` must consist of whole 64-bit words.
  void post(const std::byte* from, size_t bytes, cudaStream_t stream);

  /// Spins for about as long as a few small kernels take, and returns whether the words arrived.
  bool arrivesSoon() const;

  /// Copies the words out. They must have arrived, or the stream must be done.
  void collect(void* to, size_t bytes) const;

 private:
  /// This memory holds the count of posts that have arrived, and then the words of the last one.
  Mapping host_;
  Mapping pinned_;
  uint64_t posts_ = 0;
};

}  // namespace car
