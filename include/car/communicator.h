// One rank's end of a group. docs/operators.md states what results and failures look like.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "car/batches.h"
#include "car/collectives.h"
#include "car/errors.h"
#include "car/experts.h"
#include "car/linear.h"
#include "car/norm.h"
#include "car/store.h"
#include "car/tables.h"
#include "car/tuning.h"
#include "car/types.h"

namespace car {

/// `device.type`, `maxBytes`, `deterministic`, `transport`, `maxBlocks` and `ncclWindow` must be
/// the same on all ranks.
struct Options {
  Device device{};
  /// A wait for a peer fails after this time.
  std::chrono::duration<double> timeout = std::chrono::seconds(600);
  /// Larger messages go to NCCL, if the group has it. The default depends on the link, the GPUs
  /// and their number.
  std::optional<size_t> maxBytes{};
  /// Whether to reduce in rank order on the NCCL route too.
  bool deterministic = false;
  Transport transport = Transport::kAuto;
  /// Whether to load NCCL if the process has not.
  bool loadNccl = true;
  /// A thread polls this during its long waits on the host. Return true to end the wait with
  /// `Interrupted`.
  std::function<bool()> interrupted{};
  /// Allocates temporary GPU memory, aligned to 16 bytes, for a call that needs more than the
  /// workspace. The pointer is released as soon as its last use is queued on `stream`. The default
  /// is `cudaMallocAsync`.
  std::function<std::shared_ptr<void>(size_t bytes, Stream stream)> borrow{};
  /// All ranks follow the first of rank 0's tunings that is for their hardware.
  std::vector<Tuning> tunings{};
  /// A kernel that waits for peers has at most this many blocks, and so holds at most this many
  /// multiprocessors. That goes for NCCL's kernels too.
  std::optional<int> maxBlocks{};
  /// Whether NCCL's sums pass through a symmetric window, so that NCCL can use its multicast (NVLS)
  /// kernels. It needs NCCL 2.29.7. The default is the tuning's choice, and otherwise false.
  std::optional<bool> ncclWindow{};
};

struct Plan {
  Route route = Route::kCustom;
  Algorithm algorithm = Algorithm::kOneShot;
  /// One rank sends this many bytes of payload, after any codec.
  uint64_t wireBytes = 0;
  std::string reason;
  /// The kernel is named only on the custom route, for two ranks or more and no codec.
  std::optional<Kernel> kernel{};
};

struct Stats {
  struct Traffic {
    uint64_t calls = 0;
    uint64_t bytes = 0;
  };

  /// Calls are counted as the host issues them, so a captured call counts once, however often it is
  /// replayed.
  Traffic custom;
  Traffic nccl;
  /// While the communicator is suspended, this counts only what it still holds.
  size_t workspaceBytes = 0;
  /// This rank has skipped this many calls because of bad arguments.
  uint64_t refusals = 0;
  /// This is set only in a group that has the hierarchical route.
  std::optional<Traffic> hierarchical{};
};

/// All ranks issue their calls in one order. Any thread may call any method.
class Communicator {
 public:
  /// Collective. Succeeds, falls back or throws on all ranks together.
  Communicator(Store& store, int rank, int worldSize, const Options& options = {});

  /// Takes the place of this rank's constructor call, and makes the peers' constructors throw with
  /// `reason`.
  static void decline(Store& store, int rank, const std::string& reason);

  /// Closes the communicator.
  ~Communicator();

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const;
  int worldSize() const;
  Device device() const;

  /// Describes the count and kind of the devices, and their link. The text is the same on all
  /// ranks.
  const std::string& hardware() const;

  /// Collective. `output` has the shape and dtype of `input`, and either is the same tensor or does
  /// not overlap it. On a GPU the call is queued on `stream`, which may be capturing. The stream of
  /// the latest call must live until the next call, `check()` or `close()` has returned.
  void allreduce(const TensorView& input, const TensorView& output,
                 const AllreduceOptions& options = {}, Stream stream = nullptr);

  /// Collective. `output` has the shape of `indices` and then a row's. It is dense, and on a GPU
  /// aligned to 16 bytes. The indices must be the same on all ranks. A bad index throws
  /// std::out_of_range, which on a GPU comes from the next `check()`.
  void embedding(const Shard& shard, const TensorView& indices, const TensorView& output,
                 OutOfRange outOfRange = OutOfRange::kError, Stream stream = nullptr);

  /// Collective. The rules of `embedding` for the indices and the output's memory apply. `offsets`
  /// says where each bag starts in `indices`, table by table. `output` has a row for each sample,
  /// with the tables' sums side by side.
  void embeddingBags(std::span<const Shard> shards, const TensorView& indices,
                     const TensorView& offsets, const TensorView& output,
                     const BagOptions& options = {}, Stream stream = nullptr);

  /// Collective. `values` has a row for each index. Calls `allocate` once, and fills that memory
  /// with the distinct indices of all ranks, in order, and their sums. It waits for `stream`, which
  /// cannot be capturing, to learn their count.
  void sparseAllreduce(const TensorView& indices, const TensorView& values, int64_t tableRows,
                       const SparseAllocator& allocate, const SparseOptions& options = {},
                       Stream stream = nullptr);

  /// Collective. Sends this rank's bags to the owners of their tables' shards. If any rank has bad
  /// lengths or indices, or an owner lacks room, all bags are empty and all ranks get
  /// std::out_of_range: on the CPU from this call, and on a GPU from their next `check`.
  void jaggedAllToAll(const JaggedInput& input, const ShardPlacement& placement,
                      const ShardRows& rows, const JaggedOutput& output, Stream stream = nullptr);

  /// Collective. `input` has the sums of this rank's shards side by side, for every sample of all
  /// ranks. The dense `output` gets those of all features, for this rank's samples.
  void pooledAllToAll(const TensorView& input, const ShardPlacement& placement,
                      const ShardColumns& columns, const TensorView& output,
                      const PooledOptions& options = {}, Stream stream = nullptr);

  /// Collective. Pools the bags of a JaggedOutput in this rank's `shards`, whose place in their
  /// tables is ignored, and exchanges the sums. Those of shards with the same columns are added.
  void pooledLookup(std::span<const Shard> shards, const TensorView& indices,
                    const TensorView& offsets, const ShardPlacement& placement,
                    const ShardColumns& columns, const TensorView& output,
                    const PooledLookupOptions& options = {}, Stream stream = nullptr);

  /// Collective. `residualOut` gets the sum plus any residual, and `normed` the RMSNorm of its
  /// rows. Both are dense, with the shape and dtype of `input`, and must not overlap `weight`, the
  /// residual or each other. On a GPU they are aligned to 16 bytes, and `normed` overlaps no input.
  void allreduceRmsNorm(const TensorView& input, const TensorView& weight, const TensorView& normed,
                        const TensorView& residualOut, const NormOptions& options = {},
                        Stream stream = nullptr);

  /// Collective. Does what `allreduceRmsNorm` does, and quantizes the normed rows to FP8. The codes
  /// and the scales take the place of `normed` in its rules on overlap.
  void allreduceRmsNormFp8(const TensorView& input, const TensorView& weight,
                           const Fp8Output& normed, const TensorView& residualOut,
                           const NormOptions& options = {}, Stream stream = nullptr);

  /// Collective. Does what `allreduceRmsNorm` does, and quantizes the rounded result in blocks. The
  /// codes and the scales overlap no other argument, and on a GPU are aligned to 16 bytes.
  void allreduceRmsNormQuant(const TensorView& input, const TensorView& weight,
                             const BlockOutput& output, const TensorView& residualOut,
                             const NormOptions& options = {}, Stream stream = nullptr);

  /// Collective. `output` gets the sum over the ranks of their combined experts. It is dense,
  /// overlaps no input, and on a GPU is aligned to 16 bytes. A row that is out of range gives its
  /// token NaN on all ranks. On its own rank it also throws std::out_of_range, as in `embedding`.
  void moeAllreduce(const Experts& experts, const TensorView& output, Stream stream = nullptr);

  /// Collective. Does what `moeAllreduce` does, and then adds the residual and normalizes as
  /// `allreduceRmsNorm` does. The rules of both apply to the two outputs.
  void moeAllreduceRmsNorm(const Experts& experts, const TensorView& weight,
                           const TensorView& normed, const TensorView& residualOut,
                           const NormOptions& options = {}, Stream stream = nullptr);

  /// Collective. `output` gets the sum over the ranks of `input` times the transposed `weight`. It
  /// is dense, with a row for each row of `input`, and on a GPU aligned to 16 bytes.
  void linear(const Matrix& input, const Matrix& weight, const TensorView& output,
              const LinearOptions& options = {}, Stream stream = nullptr);

  /// Collective. Does what `linear` does, and then adds the residual and normalizes as
  /// `allreduceRmsNorm` does. The rules of both apply to the two outputs.
  void linearRmsNorm(const Matrix& input, const Matrix& weight, const TensorView& normWeight,
                     const TensorView& normed, const TensorView& residualOut,
                     const LinearNormOptions& options = {}, Stream stream = nullptr);

  /// These four are collective. An output must not overlap its input.
  void reduceScatter(const TensorView& input, const TensorView& output,
                     const ReduceScatterOptions& options = {}, Stream stream = nullptr);
  void allGather(const TensorView& input, const TensorView& output,
                 const AllGatherOptions& options = {}, Stream stream = nullptr);
  void allToAll(const TensorView& input, const TensorView& output,
                const AllToAllOptions& options = {}, Stream stream = nullptr);
  void broadcast(const TensorView& tensor, int root, Stream stream = nullptr);

  /// The sends and receives of each pair of ranks match in order, independently of the collectives.
  /// A send may wait for its receive. Between GPUs they need NCCL.
  void send(const TensorView& input, int peer, Stream stream = nullptr);
  void recv(const TensorView& output, int peer, Stream stream = nullptr);

  /// Sends and receives at once, so that neither waits for the other.
  void sendRecv(const TensorView& input, int dst, const TensorView& output, int src,
                Stream stream = nullptr);

  /// Returns what `allreduce` would do, and sends nothing.
  Plan explain(const TensorView& input, const AllreduceOptions& options = {}) const;

  Stats stats() const;

  /// Collective, with the same size on all ranks. Returns memory that peers read in place, which is
  /// valid for as long as the pointer lives.
  std::shared_ptr<void> allocate(size_t bytes);

  /// Does what `allocate` does, for an allocator to hand out in parts. A CUDA graph never keeps
  /// this memory alive, which makes its replays faster. The caller must, for as long as it replays.
  std::shared_ptr<void> allocatePool(size_t bytes);

  /// Says that this rank skips a call that its peers may make, so that its next call cannot pair
  /// with that one. `allreduce` does so itself when it refuses an argument.
  void refuse(Stream stream = nullptr) noexcept;

  /// Says that this rank skips a send to `dst`, a receive from `src`, or both.
  void refuseMessages(std::optional<int> dst, std::optional<int> src,
                      Stream stream = nullptr) noexcept;

  /// Throws any failure, or else a bad index that a GPU has met. With `wait`, first waits for the
  /// queued calls, and for replays on `stream`.
  void check(bool wait = true, Stream stream = nullptr);

  /// Collective. Waits for the device, and gives the workspace back. Captured graphs stay valid,
  /// and the memory of `allocate` and `allocatePool` is left alone. Until `resume`, a call is
  /// refused with Error, and a replay is a failed call. A second `suspend` does nothing.
  void suspend(Stream stream = nullptr);

  /// Collective. Takes the workspace again, if the communicator is suspended. If a rank lacks the
  /// memory, all ranks throw Error and stay suspended, and may try again.
  void resume(Stream stream = nullptr);

  /// Fails the communicator, which ends its waits, on the GPU and in other threads too.
  void cancel() noexcept;

  /// Closes this rank's end. It is not collective, and may be called again. It waits as `check`
  /// does, but throws nothing except `Interrupted`. A call that another thread is in gets a second
  /// to end, and is then cancelled.
  void close(Stream stream = nullptr);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace car
