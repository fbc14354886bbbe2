// The kernels of fused lookups. Each function queues one.
#pragma once

#include "compute/table_tasks.h"
#include "exchange/exchange.h"
#include "exchange/workspace.h"

namespace car {

/// What each kernel of one lookup gets besides its task.
struct LookupCall {
  Signature signature;
  TilingProof tiling;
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

void loadPushEmbedding(int worldSize);
void loadFlaggedEmbedding();
void loadStreamedBags();

}  // namespace car
