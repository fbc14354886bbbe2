// One rank's end of a group. docs/operators.md states what results and failures look like.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "car/collectives.h"
#include "car/errors.h"
#include "car/linear.h"
#include "car/norm.h"
#include "car/store.h"
#include "car/tables.h"
#include "car/tuning.h"
#include "car/types.h"

namespace car {

/// `device.type`, `maxBytes`, `deterministic` and `transport` must be the same on all ranks.
struct Options {
  Device device{};
  /// The longest wait for a peer.
  std::chrono::duration<double> timeout = std::chrono::seconds(600);
  /// Messages above it go to NCCL, where there is one. The default depends on the link.
  std::optional<size_t> maxBytes{};
  /// Reduce in rank order on the NCCL route too.
  bool deterministic = false;
  Transport transport = Transport::kAuto;
  /// Whether to load NCCL if the process has not.
  bool loadNccl = true;
  /// Polled during long waits on the host, by the thread that waits. Return true to end the wait
  /// with `Interrupted`.
  std::function<bool()> interrupted{};
  /// Lends GPU memory, aligned to 16 bytes, to a call that needs more than the workspace. It is let
  /// go as soon as its last use is queued on `stream`. The default is `cudaMallocAsync`.
  std::function<std::shared_ptr<void>(size_t bytes, Stream stream)> borrow{};
  /// All ranks follow the first of rank 0's that is for their hardware.
  std::vector<Tuning> tunings{};
};

struct Plan {
  Route route = Route::kCustom;
  Algorithm algorithm = Algorithm::kOneShot;
  /// Payload that one rank sends, after any codec.
  uint64_t wireBytes = 0;
  std::string reason;
  /// On the custom route, for two ranks or more and no codec.
  std::optional<Kernel> kernel{};
};

struct Stats {
  struct Traffic {
    uint64_t calls = 0;
    uint64_t bytes = 0;
  };

  /// As issued from the host: a captured call counts once, however often it is replayed.
  Traffic custom;
  Traffic nccl;
  size_t workspaceBytes = 0;
  /// Calls that this rank has skipped for bad arguments.
  uint64_t refusals = 0;
  /// Only in a group that has this route.
  std::optional<Traffic> hierarchical{};
};

/// All ranks issue their calls in one order. Any thread may call any method.
class Communicator {
 public:
  /// Collective. Succeeds, falls back or throws on all ranks together.
  Communicator(Store& store, int rank, int worldSize, const Options& options = {});

  /// Takes the place of this rank's constructor call, and makes the peers' throw with `reason`.
  static void decline(Store& store, int rank, const std::string& reason);

  /// Closes.
  ~Communicator();

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const;
  int worldSize() const;
  Device device() const;

  /// The count and kind of the devices, and their link. It is the same on all ranks.
  const std::string& hardware() const;

  /// Collective. `output` has the shape and dtype of `input`, and is either the same tensor or
  /// apart from it. On a GPU the call is queued on `stream`, which may be capturing. The stream of
  /// the latest call must live until the next call, `check()` or `close()` has returned.
  void allreduce(const TensorView& input, const TensorView& output,
                 const AllreduceOptions& options = {}, Stream stream = nullptr);

  /// Collective. `output` has the shape of `indices` and then a row's. It is dense, and on a GPU
  /// aligned to 16 bytes. Indices are the same on all ranks. A bad one throws std::out_of_range: on
  /// a GPU, from the next `check()`.
  void embedding(const Shard& shard, const TensorView& indices, const TensorView& output,
                 OutOfRange outOfRange = OutOfRange::kError, Stream stream = nullptr);

  /// Likewise. `offsets` has where each bag starts in `indices`, table by table.
  /// `output` has a row for each sample and the tables' sums side by side.
  void embeddingBags(std::span<const Shard> shards, const TensorView& indices,
                     const TensorView& offsets, const TensorView& output,
                     const BagOptions& options = {}, Stream stream = nullptr);

  /// Collective. `values` has a row for each index. Calls `allocate` once, and fills it with the
  /// distinct indices of all ranks, in order, and their sums. It waits for `stream`, which cannot
  /// be capturing, to learn their count.
  void sparseAllreduce(const TensorView& indices, const TensorView& values, int64_t tableRows,
                       const SparseAllocator& allocate, const SparseOptions& options = {},
                       Stream stream = nullptr);

  /// Collective. `residualOut` gets the sum plus any residual, and `normed` the RMSNorm of its
  /// rows. Both are like `input`, dense, and apart from `weight`, the residual and each other. On a
  /// GPU they are aligned to 16 bytes, and `normed` is apart from all inputs.
  void allreduceRmsNorm(const TensorView& input, const TensorView& weight, const TensorView& normed,
                        const TensorView& residualOut, const NormOptions& options = {},
                        Stream stream = nullptr);

  /// Likewise. The codes and the scales too are apart from all those.
  void allreduceRmsNormFp8(const TensorView& input, const TensorView& weight,
                           const Fp8Output& normed, const TensorView& residualOut,
                           const NormOptions& options = {}, Stream stream = nullptr);

  /// Collective. `output` gets the sum over the ranks of `input` times the transposed `weight`. It
  /// is dense, with a row for each of `input`, and on a GPU aligned to 16 bytes.
  void linear(const Matrix& input, const Matrix& weight, const TensorView& output,
              const LinearOptions& options = {}, Stream stream = nullptr);

  /// These four are collective. An output lies apart from its input.
  void reduceScatter(const TensorView& input, const TensorView& output,
                     const ReduceScatterOptions& options = {}, Stream stream = nullptr);
  void allGather(const TensorView& input, const TensorView& output,
                 const AllGatherOptions& options = {}, Stream stream = nullptr);
  void allToAll(const TensorView& input, const TensorView& output,
                const AllToAllOptions& options = {}, Stream stream = nullptr);
  void broadcast(const TensorView& tensor, int root, Stream stream = nullptr);

  /// Each pair's sends and receives match in order, apart from the collectives. A send may wait for
  /// its receive. Between GPUs they need NCCL.
  void send(const TensorView& input, int peer, Stream stream = nullptr);
  void recv(const TensorView& output, int peer, Stream stream = nullptr);

  /// Both at once, so that neither waits for the other.
  void sendRecv(const TensorView& input, int dst, const TensorView& output, int src,
                Stream stream = nullptr);

  /// What `allreduce` would do. Sends nothing.
  Plan explain(const TensorView& input, const AllreduceOptions& options = {}) const;

  Stats stats() const;

  /// Collective, with one size on all ranks. Memory that peers read in place, valid for as long as
  /// the pointer lives.
  std::shared_ptr<void> allocate(size_t bytes);

  /// Says that this rank skips a call that its peers may make, so that its next call cannot pair
  /// with that one. `allreduce` does so itself when it refuses an argument.
  void refuse(Stream stream = nullptr) noexcept;

  /// The same for a send to `dst`, a receive from `src`, or both.
  void refuseMessages(std::optional<int> dst, std::optional<int> src,
                      Stream stream = nullptr) noexcept;

  /// Throws any failure, or else a bad index that a GPU has met. With `wait`, first waits for the
  /// queued calls, and for replays on `stream`.
  void check(bool wait = true, Stream stream = nullptr);

  /// Fails the communicator, which ends its waits, on the GPU and in other threads too.
  void cancel() noexcept;

  /// Local and idempotent. Waits as `check` does, but throws nothing except `Interrupted`. A call
  /// that another thread is in gets a second to end, and is then cancelled.
  void close(Stream stream = nullptr);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace car
