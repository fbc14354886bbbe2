#include "exchange/nccl_exchange.h"

#include <utility>

#include "exchange/control_kernels.h"

namespace car {

void NcclExchange::enqueue(const NcclLink::Call& call) {
  link_.enqueue(call, [&] { watchdog_.throwIfFailed(); });
}

void NcclExchange::enter(const Signature& signature, Signature* calls) {
  enterNccl(group_, signature, calls, stream_);
  if (calls != nullptr) {
    enqueue([&](const nccl::Api& api, nccl::Comm comm) {
      return api.allGather(calls + group_.rank, calls, sizeof(Signature), nccl::kByteType, comm,
                           stream_);
    });
    compareCalls(group_, calls, stream_);
  }
}

void NcclExchange::leave() {
  leaveNccl(group_, stream_);
}

size_t NcclExchange::maxPieceBytes() const {
  return pieceBytesIn(inbox_, group_.worldSize);
}

void NcclExchange::allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                            Lend /*lend*/) {
  if (std::exchange(exchanged_, true)) {
    reportNcclProgress(group_, stream_);
  }
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    api.groupStart();
    for (int peer = 0; peer < group_.worldSize; ++peer) {
      const Piece& sent = outgoing[peer];
      Piece& received = incoming[peer];
      if (received.data == nullptr) {
        received.data = inbox_.data + (peer * maxPieceBytes());
      }
      if (peer == group_.rank && sent.data == received.data) {
        continue;
      }
      // NCCL reports an error in a group at the group's end too.
      if (sent.bytes > 0) {
        api.send(sent.data, sent.bytes, nccl::kByteType, peer, comm, stream_);
      }
      if (received.bytes > 0) {
        api.recv(received.data, received.bytes, nccl::kByteType, peer, comm, stream_);
      }
    }
    return api.groupEnd();
  });
}

void NcclExchange::allreduce(const std::byte* input, std::byte* output, const AllreduceSpec& spec) {
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    return api.allReduce(input, output, spec.count, nccl::typeOf(spec.dtype), nccl::opOf(spec.op),
                         comm, stream_);
  });
}

}  // namespace car
