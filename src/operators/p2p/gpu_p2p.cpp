#include "compute/cuda_compute.h"
#include "operators/gpu_call.h"
#include "operators/p2p/p2p.h"

namespace car {
namespace {

// A message as NCCL takes it.
struct Wire {
  Piece piece;
  /// `copy` is null if NCCL reads or writes the tensor in place.
  Borrowed copy;
  MessageEnd end{};
};

// Ranks without heaps can compare only what NCCL carries, so there two words follow the data.
Wire wireFor(const GpuCall& on, const std::optional<Message>& message) {
  if (!message) {
    return {};
  }
  const auto& [tensor, spec] = *message;
  Wire wire{{tensor.data, tensor.count * elementBytes(tensor.dtype)},
            nullptr,
            {.counts = on.resources.countsOf(spec.kind, spec.rank),
             .peer = spec.rank,
             .ours = signatureOf(spec),
             .theirs = signatureOf(matchOf(spec, on.group.rank)),
             .words = nullptr,
             .wordCount = 0}};
  const bool checksummed = !on.resources.topology.hasHeaps();
  if (checksummed) {
    wire.end.wordCount = divideUp(wire.piece.bytes, sizeof(uint64_t)) + 2;
    wire.piece.bytes = wire.end.wordCount * sizeof(uint64_t);
  }
  if (checksummed || !tensor.isFlat()) {
    wire.copy = on.memory.borrow(wire.piece.bytes);
    wire.piece.data = wire.copy.get();
    wire.end.words = checksummed ? reinterpret_cast<uint64_t*>(wire.piece.data) : nullptr;
  }
  return wire;
}

void copyToSelf(const GpuCall& on, const Layout& input, const Layout& output) {
  CudaCompute compute(on.stream);
  compute.unpack(flattened(input, compute, on.memory).get(), output, 0, output.count);
  on.poisonIfFailed(output);
}

}  // namespace

void PointToPoint::queueOnGpu(const GpuCall& on) const {
  const auto& [sent, received] = messages;
  if (sent && received && isToSelf) {
    copyToSelf(on, sent->tensor, received->tensor);
    return;
  }
  if (!on.resources.nccl) {
    refuse("sends and receives between GPUs need NCCL: ", on.resources.topology.whyNoNccl);
  }
  CudaCompute compute(on.stream);
  const Wire out = wireFor(on, sent);
  const Wire in = wireFor(on, received);
  if (sent && out.copy) {
    compute.pack(sent->tensor, 0, sent->tensor.count, out.piece.data);
  }
  const MessageEnds ends{{out.end, in.end}};
  const MessagePeers involved{sent ? sent->spec.rank : MessagePeers::kNone,
                              received ? received->spec.rank : MessagePeers::kNone};
  NcclExchange exchange = on.ncclExchange(involved);
  on.guardNccl(
      involved,
      [&] {
        openMessages(on.group, ends, involved, on.stream);
        exchange.sendAndReceive(out.piece, in.piece);
      },
      [&] {
        on.resources.nccl->awaitAbort();
        closeMessages(on.group, ends, on.stream);
        if (messages.received) {
          const Layout& output = messages.received->tensor;
          if (in.copy) {
            compute.unpack(in.piece.data, output, 0, output.count);
          }
          on.poisonIfFailed(output);
        }
      });
}

}  // namespace car
