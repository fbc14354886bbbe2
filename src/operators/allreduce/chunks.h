// Cuts a call on any tensors into chunks that are dense, aligned and of a bounded size.
#pragma once

#include <algorithm>

#include "operators/allreduce/allreduce.h"

namespace car {

/// A chunk's `input` may be its `output`.
struct Chunk {
  std::byte* input;
  std::byte* output;
  int64_t count;
  Reduction reduction;
};

Chunk openChunk(const Allreduce& call, int64_t begin, int64_t count, Compute& compute,
                const Scratch& scratch);

/// Calls `body(chunk)`, which fills the chunk's output. An empty tensor has one empty chunk, since
/// ranks still compare their calls. The cuts depend on `maxBytes` and the size alone.
template <class Body>
void forEachChunk(const Allreduce& call, size_t maxBytes, Compute& compute, const Scratch& scratch,
                  const Body& body) {
  const auto step =
      static_cast<int64_t>(std::min(maxBytes, scratch.bytes) / elementBytes(call.spec.dtype));
  for (int64_t begin = 0; begin == 0 || begin < call.spec.count; begin += step) {
    const Chunk chunk =
        openChunk(call, begin, std::min(step, call.spec.count - begin), compute, scratch);
    body(chunk);
    if (chunk.output == scratch.data) {
      compute.unpack(chunk.output, call.output, begin, chunk.count);
    }
  }
}

/// Adds the call's bias to an output that holds the result without it.
void addBias(const Allreduce& call, Compute& compute, const Scratch& scratch);

}  // namespace car
