#include "exchange/nccl_exchange.h"

#include <algorithm>
#include <utility>

#include "exchange/control_kernels.h"
#include "link/cuda_api.h"

namespace car {

void NcclExchange::enqueue(const NcclLink::Call& call) {
  // While NCCL connects under capture, no kernel runs for the watchdog to see. Otherwise the
  // watchdog knows better which ends of a message are still needed.
  const bool mindsPeers = capturing_ || involved_.areAll();
  link_.enqueue(call, [&](Seconds waited) {
    watchdog_.throwIfFailed();
    if (mindsPeers && waited > Watchdog::kGraceForGonePeer) {
      watchdog_.throwIfAnyIsLost(waited, involved_);
    }
  });
}

std::optional<int> NcclExchange::unmetOpposite() const {
  if (link_.hasMetOpposite || group_.worldSize % 2 != 0) {
    return std::nullopt;
  }
  return (group_.rank + (group_.worldSize / 2)) % group_.worldSize;
}

// NCCL connects both directions between opposite ranks in one exchange, and trusts that their calls
// mirror each other. If they don't, its kernel writes out of bounds (NVIDIA/nccl, pull request
// 2407). So the pair's first call is a greeting that goes both ways. A capture cannot have one:
// replays would repeat it, and a launch beside the capture would break the capture.
void NcclExchange::greet(int opposite) {
  if (capturing_) {
    return;
  }
  constexpr size_t kBytes = sizeof(uint64_t);
  auto* words = reinterpret_cast<std::byte*>(group_.state->greeting);
  enqueuePair({words, kBytes}, opposite, {words + kBytes, kBytes}, opposite);
}

void NcclExchange::enter(const Signature& signature, CallRecord* calls) {
  signature_ = signature;
  enterNccl(group_, signature, calls, stream_);
  if (calls != nullptr) {
    enqueue([&](const nccl::Api& api, nccl::Comm comm) {
      return api.allGather(calls + group_.rank, calls, sizeof(*calls), nccl::kByteType, comm,
                           stream_);
    });
    compareCalls(group_, calls, stream_);
  }
}

void NcclExchange::confirm() {
  if (!watchdog_.seesPeers()) {
    prepareConfirmation(group_, signature_, ++confirmations_, stream_);
    auto* word = reinterpret_cast<std::byte*>(&group_.state->confirmation);
    allreduce(word, word, {.count = 1, .dtype = DType::kInt64});
  }
  verifyConfirmation(group_, signature_, confirmations_, stream_);
}

void NcclExchange::leave() {
  link_.awaitAbort();
  leaveNccl(group_, stream_);
}

size_t NcclExchange::maxPieceBytes() const {
  return pieceBytesIn(inbox_, group_.worldSize);
}

void NcclExchange::beginExchange() {
  if (std::exchange(exchanged_, true)) {
    reportNcclProgress(group_, stream_);
  }
}

void NcclExchange::copy(std::byte* to, Piece from) const {
  if (from.bytes > 0) {
    checkCuda(cudaMemcpyAsync(to, from.data, from.bytes, cudaMemcpyDeviceToDevice, stream_),
              "copying a piece of a message");
  }
}

// All peers are in one NCCL group, since serving one at a time would add crossings in sequence.
void NcclExchange::allToAll(std::span<const Piece> outgoing, std::span<Piece> incoming,
                            ReadInPlace /*inPlace*/) {
  beginExchange();
  if (const std::optional<int> opposite = unmetOpposite()) {
    const bool sends = outgoing[*opposite].bytes > 0;
    const bool receives = incoming[*opposite].bytes > 0;
    if (sends != receives) {
      greet(*opposite);
    }
    link_.hasMetOpposite = sends || receives;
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

// NCCL's ring moves a byte faster than its sends do, but takes only pieces of one size. So shorter
// ones are padded, unless that would cost more than it gains.
void NcclExchange::allGather(std::span<const Piece> outgoing, std::span<Piece> incoming) {
  const size_t bytes = roundUp(std::ranges::max(incoming, {}, &Piece::bytes).bytes, kVectorBytes);
  size_t padding = 0;
  bool inPlace = incoming[0].data != nullptr;
  for (size_t offset = 0; const Piece& piece : incoming) {
    padding += bytes - piece.bytes;
    inPlace = inPlace && piece.bytes == bytes && piece.data == incoming[0].data + offset;
    offset += bytes;
  }
  if (bytes == 0 || padding > bytes * incoming.size() / 8) {
    allToAll(outgoing, incoming, ReadInPlace::kNo);
    return;
  }
  beginExchange();
  std::byte* all = inPlace ? incoming[0].data : inbox_.data;
  std::byte* own = outgoing[0].data;
  if (outgoing[0].bytes < bytes) {
    own = all + (group_.rank * bytes);
    copy(own, outgoing[0]);
  }
  allGatherEvenly({own, bytes}, all);
  for (int peer = 0; !inPlace && peer < group_.worldSize; ++peer) {
    Piece& piece = incoming[peer];
    if (piece.data == nullptr) {
      piece.data = all + (peer * bytes);
    } else if (peer != group_.rank || piece.data != outgoing[0].data) {
      copy(piece.data, {all + (peer * bytes), piece.bytes});
    }
  }
}

void NcclExchange::allreduce(const std::byte* input, std::byte* output, const AllreduceSpec& spec) {
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    return api.allReduce(input, output, spec.count, nccl::typeOf(spec.dtype), nccl::opOf(spec.op),
                         comm, stream_);
  });
}

void NcclExchange::reduceScatter(const std::byte* input, std::byte* output,
                                 const AllreduceSpec& spec) {
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    return api.reduceScatter(input, output, spec.count, nccl::typeOf(spec.dtype),
                             nccl::opOf(spec.op), comm, stream_);
  });
}

void NcclExchange::allGatherEvenly(Piece input, std::byte* output) {
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    return api.allGather(input.data, output, input.bytes, nccl::kByteType, comm, stream_);
  });
}

void NcclExchange::broadcast(const std::byte* input, Piece output, int root) {
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    return api.broadcast(root == group_.rank ? input : output.data, output.data, output.bytes,
                         nccl::kByteType, root, comm, stream_);
  });
}

void NcclExchange::compareSplits(IndexChecksum* checksums, uint64_t term) {
  IndexChecksum* own = checksums + group_.rank;
  setWord(&own->term, term, stream_);
  allGatherEvenly({reinterpret_cast<std::byte*>(own), sizeof(IndexChecksum)},
                  reinterpret_cast<std::byte*>(checksums));
  compareChecksums(group_, checksums, 0, Cause::kOtherSplits, stream_);
}

// The group has one message each way. NCCL would serve further ones in sequence, and one end could
// then wait for a call that the other end makes later.
void NcclExchange::sendAndReceive(Piece sent, Piece received) {
  if (const std::optional<int> opposite = unmetOpposite(); opposite && involved_.has(*opposite)) {
    greet(*opposite);
    link_.hasMetOpposite = true;
  }
  enqueuePair(sent, involved_.dst, received, involved_.src);
}

void NcclExchange::enqueuePair(Piece sent, int dst, Piece received, int src) {
  enqueue([&](const nccl::Api& api, nccl::Comm comm) {
    api.groupStart();
    if (sent.bytes > 0) {
      api.send(sent.data, sent.bytes, nccl::kByteType, dst, comm, stream_);
    }
    if (received.bytes > 0) {
      api.recv(received.data, received.bytes, nccl::kByteType, src, comm, stream_);
    }
    return api.groupEnd();
  });
}

}  // namespace car
