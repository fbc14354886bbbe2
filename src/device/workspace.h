// What the kernels of a GPU communicator keep where. Host and device both use these offsets.
#pragma once

#include "device/hooks.h"
#include "device/status.h"
#include "format/layout.h"

namespace car {

inline constexpr int kRoundBits = 14;

inline constexpr int kTagBits = 64 - kCountBits;

/// A call's signature, and the address of its data. Each word carries the step's low kTagBits.
struct alignas(32) Header {
  uint64_t options;
  uint64_t count;
  uint64_t refusals;
  uint64_t source;
};

/// For each peer's block of one number: the step, and in the low kRoundBits how many of its rounds
/// that block has done. A GPU reads a line of host memory once at a time, so each has its own.
struct alignas(128) RoundFlags {
  uint64_t of[kMaxPeers];
};

/// What a lookup's kernels compare besides the call, in docs/protocol.md. Neither word is ever all
/// ones.
struct alignas(kVectorBytes) IndexChecksum {
  uint64_t digest;
  uint64_t term;
};

/// The ranks' shares add up to `whole`, in the bits that a header has room for, if their shards
/// tile the tables. An uneven all-to-all's add up to 0.
struct TilingChecksum {
  static constexpr uint64_t kMask = ~uint64_t{0} >> 16;

  uint64_t term;
  uint64_t whole;
};

/// What ranks without heaps gather in place of headers.
struct CallRecord {
  Signature call;
  uint64_t messageBalance;
};

/// The start of a rank's heap. Peers write it, each to the elements under its own rank, and only
/// the owner reads it.
struct alignas(4096) Control {
  /// A ring, by the step. Two would do for the protocol; the rest are the peers' trails.
  Header headers[CallHistory::kLength][kMaxPeers];
  /// By barrier and block: the last step in which the peer's block got there.
  uint64_t flags[2][kMaxBlocks][kMaxPeers];
  RoundFlags rounds[kMaxBlocks];
  Failure aborts[kMaxPeers];
  uint64_t probes[kMaxPeers];
  /// By the message's parity and by whether the peer sends or receives it: the peer's call.
  Header envelopes[2][2][kMaxPeers];
};

/// Where a grid's warps tell each other what they have found in their parts of some rows.
struct RowPartials {
  /// The rows that a warp has at a time.
  static constexpr int kRows = kMaxPeers;

  struct alignas(kVectorBytes) Entry {
    float value;
    uint32_t round;
    uint64_t step;
  };

  /// By the round's parity, row and warp.
  Entry entries[2][kRows][kMaxBlocks * kMaxThreads / 32];
};

/// In this rank's own memory.
struct alignas(4096) State {
  /// In `failed`, besides 0. A step that is under way at `close()` has yet to tell its peers.
  static constexpr uint64_t kReported = 1;
  static constexpr uint64_t kClosed = 2;

  /// The last step that has ended. Each block has a copy, so that none waits for another.
  uint64_t steps[kMaxBlocks];
  /// These two are read as one vector.
  alignas(kVectorBytes) uint64_t failed;
  uint64_t refusals;
  /// The last step in which a block took on filling the output.
  uint64_t poisoned;
  /// How many complaints a thread has taken on filing.
  uint64_t badIndices;
  /// Across hosts, the sum of the ranks' confirmations of a step.
  uint64_t confirmation;
  /// What goes out and what comes in when NCCL connects two ranks. Its value means nothing.
  uint64_t greeting[2];
  /// Without heaps: the messages that this rank has sent, less those that it has received.
  uint64_t messageBalance;
  Hooks hooks;
  /// Block 0's copies of the latest headers, if the heaps are on the host.
  alignas(128) Header relayed[kMaxPeers];
  RowPartials rowPartials;
  /// How many blocks have finished the current CoopStep.
  uint32_t finishedBlocks;
};

/// Byte offsets in a rank's heap, after its Control.
struct HeapMap {
  /// A copy of this rank's input, which peers read.
  static constexpr size_t kStaging = sizeof(Control);
  /// The slice that this rank has reduced, which peers read.
  static constexpr size_t kResult = kStaging + kChunkBytes;
  /// Where a GEMM writes, and peers read in place. Unlike the staging area it is still written
  /// after a failure, so only kernels that look for an abort may read it.
  static constexpr size_t kProducts = kResult + (kChunkBytes / 2);
  /// From here on, peers write, and a word that is all ones is empty. First a IndexChecksum by the
  /// step's parity, block and peer.
  static constexpr size_t kChecksums = kProducts + kChunkBytes;
  /// Then slots for data: by the step's parity, one for each peer.
  static constexpr size_t kSlots =
      kChecksums + (sizeof(IndexChecksum) * 2 * kMaxBlocks * kMaxPeers);

  /// In each set. A peer's slot is its rank, so that the offset is a constant in a kernel; only the
  /// large slot between two ranks goes without an unused twin.
  CAR_INLINE static constexpr size_t slots(int worldSize) { return worldSize == 2 ? 1 : kMaxPeers; }

  /// In two-shot, each peer has one for its share of a slice and one for its result.
  CAR_INLINE static constexpr size_t sliceSlotBytes(int capacity) {
    return slotSetBytes(capacity) / 2 / capacity;
  }

  static size_t bytes(int worldSize) { return kSlots + (2 * slotSetBytes(worldSize)); }
};

static_assert(slotSetBytes(2) <= kChunkBytes && HeapMap::kSlots % kVectorBytes == 0);

/// Where the peers read this rank's input.
struct PeerInput {
  /// Whether the kernel first copies it to the staging area.
  bool staged;
  /// In each rank's own addresses.
  uintptr_t seenAt[kMaxPeers];
};

/// The first argument of every kernel that takes part in the protocol.
struct Group {
  int rank;
  int worldSize;
  /// All null where NCCL is the only way.
  std::byte* heaps[kMaxPeers];
  State* state;
  Status* status;
  uint64_t timeoutTicks;
  uint64_t timeoutMs;
  /// The largest grid. It is the same on all ranks, and all their grids fit on the GPUs at once.
  uint32_t maxBlocks;
  bool dependentLaunch;
  /// Whether the heaps are in pinned host memory.
  bool heapsOnHost;
  /// On this GPU, for what this rank sends to itself. It holds a chunk.
  std::byte* toSelf;
  /// `heaps` once more, so that a kernel needs no rank to find one. The peers' are by `peerIndex`.
  std::byte* ownHeap;
  std::byte* peerHeaps[kMaxPeers - 1];

  /// Each rank takes its peers from the next rank on, so that all start at different links. Turn
  /// `worldSize - 1` is its own.
  CAR_INLINE int peerAt(int peerIndex) const {
    const int next = rank + 1 + peerIndex;
    return next < worldSize ? next : next - worldSize;
  }

  template <class OfRank>
  void setHeaps(const OfRank& heapOf) {
    ownHeap = heaps[rank] = heapOf(rank);
    for (int peerIndex = 0; peerIndex + 1 < worldSize; ++peerIndex) {
      peerHeaps[peerIndex] = heaps[peerAt(peerIndex)] = heapOf(peerAt(peerIndex));
    }
  }
};

}  // namespace car
