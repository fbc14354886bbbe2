// The kernels of lookups on a GPU. Each function queues what it names.
#pragma once

#include "compute/memory_access.h"
#include "device/workspace.h"
#include "exchange/exchange.h"
#include "operators/embedding/gpu_tasks.h"

namespace car {

struct EmbeddingBags;

/// The argument that each kernel of one lookup gets besides its task.
struct LookupCall {
  Signature signature;
  TilingChecksum tiling;
  /// A kernel that fails poisons this. It is the output, or empty if the call has several kernels.
  Piece output;
};

/// Returns whether `pushEmbedding` can take a whole call, given that its rows fit in the slots.
bool canPush(const EmbeddingTask& task);

void pushEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                   Stream stream);
void flaggedEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                      Stream stream);

/// Returns the task of a call. `copies` keeps whatever had to be copied.
BagTask taskOf(const EmbeddingBags& call, const MemoryAccess& memory, Stream stream,
               std::array<Borrowed, 4>& copies);

/// The elements of the output that one kernel makes.
struct BagChunk {
  /// Returns the largest `count` that one kernel can take.
  static int64_t limit(Codec codec, bool scatter, int worldSize);

  int64_t first;
  int64_t count;
  bool scatter;
};

/// Queues the fused kernel for bags, which serves only sums in float32.
void streamedBags(const Group& group, const LookupCall& call, const BagTask& task,
                  const BagChunk& chunk, Codec codec, Stream stream);

// The kernels above are the fused forms, and those below are steps of the staged forms.

/// Writes this rank's segments, and zeros for the others'. Adds to the digest in `own`.
void packRows(const Group& group, const EmbeddingTask& task, std::byte* segments,
              IndexChecksum* own, Stream stream);
void unpackRows(const EmbeddingTask& task, const std::byte* segments, Stream stream);

/// Copies `count` tables to GPU memory, in a way that a graph can replay.
void uploadTables(const PooledTable* tables, int count, PooledTable* to, Stream stream);

/// These are the GPU's `Pooling::pool` and `finish`. `poolBags` adds to any digest in `own`. With a
/// `finding`, it leaves a bad index there instead of reporting it.
void poolBags(const Group& group, const BagTask& task, const Sums& sums, IndexChecksum* own,
              Finding* finding, Stream stream);
void finishBags(const BagTask& task, const std::byte* sums, DType wide, int64_t first,
                int64_t count, Stream stream);

}  // namespace car
