#include "car/communicator.h"

#include "communicator/dispatcher.h"
#include "operators/batches/jagged.h"
#include "operators/batches/pooled.h"
#include "operators/embedding/embedding.h"
#include "operators/experts/experts.h"
#include "operators/linear/linear.h"
#include "operators/norm/norm.h"
#include "operators/norm/quantized_norm.h"
#include "operators/p2p/p2p.h"
#include "operators/redistribute/redistribute.h"
#include "operators/sparse/sparse.h"

namespace car {

struct Communicator::Impl : Dispatcher {
  using Dispatcher::Dispatcher;

  Member self() const { return {rank(), topology().worldSize}; }
};

Communicator::Communicator(Store& store, int rank, int worldSize, const Options& options)
    : impl_(std::make_unique<Impl>(store, rank, worldSize, options)) {}

void Communicator::decline(Store& store, int rank, const std::string& reason) {
  Bootstrap(store, rank, rank + 1, {}).abandon(reason);
}

Communicator::~Communicator() {
  if (impl_->isForkedCopy()) {
    // The communicator's threads and GPU context stayed in the parent, so the copy is leaked.
    [[maybe_unused]] const Impl* leaked = impl_.release();
    return;
  }
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The communicator is closed all the same.
  }
}

int Communicator::rank() const {
  return impl_->rank();
}

int Communicator::worldSize() const {
  return impl_->topology().worldSize;
}

Device Communicator::device() const {
  return impl_->device();
}

const std::string& Communicator::hardware() const {
  return impl_->topology().hardware;
}

void Communicator::allreduce(const TensorView& input, const TensorView& output,
                             const AllreduceOptions& options, Stream stream) {
  impl_->run("car::allreduce", stream, [&] { return checkedAllreduce(input, output, options); });
}

void Communicator::embedding(const Shard& shard, const TensorView& indices,
                             const TensorView& output, OutOfRange outOfRange, Stream stream) {
  impl_->run("car::embedding", stream, [&] {
    return checkedEmbedding(shard, indices, output, outOfRange, impl_->topology());
  });
}

void Communicator::embeddingBags(std::span<const Shard> shards, const TensorView& indices,
                                 const TensorView& offsets, const TensorView& output,
                                 const BagOptions& options, Stream stream) {
  impl_->run("car::embeddingBags", stream, [&] {
    return checkedBags(shards, indices, offsets, output, options, impl_->topology());
  });
}

void Communicator::sparseAllreduce(const TensorView& indices, const TensorView& values,
                                   int64_t tableRows, const SparseAllocator& allocate,
                                   const SparseOptions& options, Stream stream) {
  impl_->run("car::sparseAllreduce", stream,
             [&] { return checkedSparse(indices, values, tableRows, allocate, options); });
}

void Communicator::allreduceRmsNorm(const TensorView& input, const TensorView& weight,
                                    const TensorView& normed, const TensorView& residualOut,
                                    const NormOptions& options, Stream stream) {
  impl_->run("car::allreduceRmsNorm", stream,
             [&] { return checkedNorm(input, weight, normed, residualOut, options); });
}

void Communicator::allreduceRmsNormFp8(const TensorView& input, const TensorView& weight,
                                       const Fp8Output& normed, const TensorView& residualOut,
                                       const NormOptions& options, Stream stream) {
  impl_->run("car::allreduceRmsNormFp8", stream,
             [&] { return checkedNorm(input, weight, normed, residualOut, options); });
}

void Communicator::allreduceRmsNormQuant(const TensorView& input, const TensorView& weight,
                                         const BlockOutput& output, const TensorView& residualOut,
                                         const NormOptions& options, Stream stream) {
  impl_->run("car::allreduceRmsNormQuant", stream,
             [&] { return checkedQuantizedNorm(input, weight, output, residualOut, options); });
}

void Communicator::jaggedAllToAll(const JaggedInput& input, const ShardPlacement& placement,
                                  const ShardRows& rows, const JaggedOutput& output,
                                  Stream stream) {
  impl_->run("car::jaggedAllToAll", stream,
             [&] { return checkedJagged(input, placement, rows, output, impl_->self()); });
}

void Communicator::pooledAllToAll(const TensorView& input, const ShardPlacement& placement,
                                  const ShardColumns& columns, const TensorView& output,
                                  const PooledOptions& options, Stream stream) {
  impl_->run("car::pooledAllToAll", stream, [&] {
    return checkedPooled(input, placement, columns, output, options, impl_->self());
  });
}

void Communicator::pooledLookup(std::span<const Shard> shards, const TensorView& indices,
                                const TensorView& offsets, const ShardPlacement& placement,
                                const ShardColumns& columns, const TensorView& output,
                                const PooledLookupOptions& options, Stream stream) {
  impl_->run("car::pooledLookup", stream, [&] {
    return checkedPooledLookup(shards, indices, offsets, placement, columns, output, options,
                               impl_->self());
  });
}

void Communicator::moeAllreduce(const Experts& experts, const TensorView& output, Stream stream) {
  impl_->run("car::moeAllreduce", stream, [&] { return checkedExperts(experts, output); });
}

void Communicator::moeAllreduceRmsNorm(const Experts& experts, const TensorView& weight,
                                       const TensorView& normed, const TensorView& residualOut,
                                       const NormOptions& options, Stream stream) {
  impl_->run("car::moeAllreduceRmsNorm", stream,
             [&] { return checkedNormedExperts(experts, weight, normed, residualOut, options); });
}

void Communicator::linear(const Matrix& input, const Matrix& weight, const TensorView& output,
                          const LinearOptions& options, Stream stream) {
  impl_->run("car::linear", stream, [&] { return checkedLinear(input, weight, output, options); });
}

void Communicator::linearRmsNorm(const Matrix& input, const Matrix& weight,
                                 const TensorView& normWeight, const TensorView& normed,
                                 const TensorView& residualOut, const LinearNormOptions& options,
                                 Stream stream) {
  impl_->run("car::linearRmsNorm", stream, [&] {
    return checkedNormedLinear(input, weight, normWeight, normed, residualOut, options);
  });
}

void Communicator::reduceScatter(const TensorView& input, const TensorView& output,
                                 const ReduceScatterOptions& options, Stream stream) {
  impl_->run("car::reduceScatter", stream,
             [&] { return checkedReduceScatter(input, output, options, impl_->self()); });
}

void Communicator::allGather(const TensorView& input, const TensorView& output,
                             const AllGatherOptions& options, Stream stream) {
  impl_->run("car::allGather", stream,
             [&] { return checkedAllGather(input, output, options, impl_->self()); });
}

void Communicator::allToAll(const TensorView& input, const TensorView& output,
                            const AllToAllOptions& options, Stream stream) {
  impl_->run("car::allToAll", stream,
             [&] { return checkedAllToAll(input, output, options, impl_->self()); });
}

void Communicator::broadcast(const TensorView& tensor, int root, Stream stream) {
  impl_->run("car::broadcast", stream,
             [&] { return checkedBroadcast(tensor, root, impl_->self()); });
}

void Communicator::send(const TensorView& input, int peer, Stream stream) {
  impl_->run("car::send", stream, [&] { return checkedSend(input, peer, impl_->self()); }, peer);
}

void Communicator::recv(const TensorView& output, int peer, Stream stream) {
  impl_->run(
      "car::recv", stream, [&] { return checkedRecv(output, peer, impl_->self()); }, {}, peer);
}

void Communicator::sendRecv(const TensorView& input, int dst, const TensorView& output, int src,
                            Stream stream) {
  impl_->run(
      "car::sendRecv", stream,
      [&] { return checkedSendRecv(input, dst, output, src, impl_->self()); }, dst, src);
}

Plan Communicator::explain(const TensorView& input, const AllreduceOptions& options) const {
  return car::explain(impl_->topology(), checkedSpec(input, options));
}

Stats Communicator::stats() const {
  return impl_->stats();
}

std::shared_ptr<void> Communicator::allocate(size_t bytes) {
  return impl_->allocate(bytes, HeldByGraphs::kYes);
}

std::shared_ptr<void> Communicator::allocatePool(size_t bytes) {
  return impl_->allocate(bytes, HeldByGraphs::kNo);
}

void Communicator::refuse(Stream stream) noexcept {
  impl_->refuse({}, {}, stream);
}

void Communicator::refuseMessages(std::optional<int> dst, std::optional<int> src,
                                  Stream stream) noexcept {
  impl_->refuse(dst, src, stream);
}

void Communicator::check(bool wait, Stream stream) {
  impl_->check(wait, stream);
}

void Communicator::suspend(Stream stream) {
  impl_->suspend(stream);
}

void Communicator::resume(Stream stream) {
  impl_->resume(stream);
}

void Communicator::cancel() noexcept {
  impl_->cancel();
}

void Communicator::close(Stream stream) {
  impl_->close(stream);
}

}  // namespace car
