// The kernels of lookups on a GPU. Each function queues what it names.
#pragma once

#include "device/workspace.h"
#include "exchange/exchange.h"
#include "operators/embedding/gpu_tasks.h"

namespace car {

/// What each kernel of one lookup gets besides its task.
struct LookupCall {
  Signature signature;
  TilingChecksum tiling;
  /// What a kernel that fails fills: the output, or nothing if the call has other kernels too.
  Piece output;
};

/// Whether `pushEmbedding` takes a task that is a whole call, if its rows fit in the slots.
bool canPush(const EmbeddingTask& task);

void pushEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                   Stream stream);
void flaggedEmbedding(const Group& group, const LookupCall& call, const EmbeddingTask& task,
                      Stream stream);

/// The elements of the output that one kernel makes.
struct BagChunk {
  /// The most that `count` may be.
  static int64_t limit(Codec codec, bool scatter, int worldSize);

  int64_t first;
  int64_t count;
  bool scatter;
};

/// For float32 sums.
void streamedBags(const Group& group, const LookupCall& call, const BagTask& task,
                  const BagChunk& chunk, Codec codec, Stream stream);

// The kernels above are the fused forms, and those below are steps of the staged forms.

/// Writes this rank's segments, and zeros for the others'. Adds to the digest in `own`.
void packRows(const Group& group, const EmbeddingTask& task, std::byte* segments,
              IndexChecksum* own, Stream stream);
void unpackRows(const EmbeddingTask& task, const std::byte* segments, Stream stream);

/// Copies `count` tables to GPU memory, in a way that a graph can replay.
void uploadTables(const PooledTable* tables, int count, PooledTable* to, Stream stream);

/// As in Pooling. `poolBags` adds to the digest in `own`.
void poolBags(const Group& group, const BagTask& task, const Sums& sums, IndexChecksum* own,
              Stream stream);
void finishBags(const BagTask& task, const std::byte* sums, DType wide, int64_t first,
                int64_t count, Stream stream);

}  // namespace car
