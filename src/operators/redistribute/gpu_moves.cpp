#include "compute/cuda_compute.h"
#include "format/hash.h"
#include "operators/gpu_call.h"
#include "operators/redistribute/gpu_wire_buffers.h"
#include "operators/redistribute/move_kernels.h"
#include "operators/redistribute/redistribute.h"

namespace car {
namespace {

// Each part counts for its sender and against its receiver. So the terms of all ranks add up to 0
// if they agree on the sizes.
uint64_t termOfSplits(const Rearrangement& call, int rank) {
  const auto hashOf = [](int from, int to, const Layout& part) {
    return digestOf(digestOf((from * (int64_t{1} << 32)) + to) + part.count);
  };
  uint64_t term = 0;
  for (int peer = 0; call.spec.kind == Operator::kUnevenAllToAll && peer < std::ssize(call.sent);
       ++peer) {
    term += hashOf(rank, peer, call.sent[peer]) - hashOf(peer, rank, call.received[peer]);
  }
  return term;
}

// Some calls have a single span, which serves all ranks.
const PitchedSpan& spanFor(const WireBuffers& buffers, int rank) {
  return buffers.spans()[buffers.spans().size() == 1 ? 0 : rank];
}

// A broadcast's root has no output, and keeps its values whatever happens to a copy of them.
void deliver(const GpuCall& on, const Rearrangement& call, const WireBuffers& received) {
  if (call.output.count > 0) {
    CudaCompute compute(on.stream);
    received.deliver(compute, on.resources.scratch);
  }
}

MoveTask taskOf(const GpuCall& on, const Rearrangement& call, const WireBuffers& sent,
                const WireBuffers& received) {
  const MoveSpec& spec = call.spec;
  const int self = on.group.rank;
  MoveTask task{.signature = on.signature,
                .reduction = {spec.dtype, spec.op, {}},
                .sent = {},
                .received = {},
                .own = spanFor(sent, self),
                .kept = spanFor(received, self),
                .longest = 0,
                .bytePoison = call.output.bytePoison,
                .splits = {termOfSplits(call, self) & TilingChecksum::kMask, 0}};
  size_t longest = wireBytesOf(spec.longest, spec.dtype, spec.codec);
  for (int rank = 0; rank < on.group.worldSize; ++rank) {
    longest = std::max({longest, spanFor(sent, rank).bytes, spanFor(received, rank).bytes});
    if (rank != self) {
      task.sent[rank] = spanFor(sent, rank);
      task.received[rank] = spanFor(received, rank);
    }
  }
  if (const size_t limit = streamedPartLimit(on.group.worldSize); longest > limit) {
    refuse("a part has ", longest, " bytes, and the custom kernels move up to ", limit,
           "; make several calls");
  }
  task.longest = divideUp(longest, kVectorBytes);
  // A broadcast's root has its values in place already.
  if (task.own.data == task.kept.data) {
    task.own = task.kept = {};
  }
  return task;
}

void overHeaps(const GpuCall& on, const Rearrangement& call) {
  CudaCompute compute(on.stream);
  const WireBuffers sent(call.sent, call.spec.codec, WireBuffers::Shape::kPitched, on.memory);
  const WireBuffers received(call.received, call.spec.codec, WireBuffers::Shape::kPitched,
                             on.memory);
  const MoveTask task = taskOf(on, call, sent, received);
  sent.fill(compute, on.resources.scratch);
  on.awaitPeersInBackground();
  if (call.sentCounts != nullptr) {
    countedMoves(on.group, task, call.sentCounts, on.stream);
  } else if (call.spec.kind == Operator::kUnevenAllToAll) {
    unevenMoves(on.group, task, call.spec, mostPushedBytes(on.resources.topology), on.stream);
  } else if (call.method == MoveMethod::kPushed) {
    pushMoves(on.group, task, call.spec, on.stream);
  } else {
    streamMoves(on.group, task, call.spec, on.stream);
  }
  deliver(on, call, received);
  if (call.spec.codec != Codec::kNone) {
    on.poisonIfFailed(call.output);
  }
}

std::vector<Piece> piecesOf(const WireBuffers& buffers, int worldSize) {
  std::vector<Piece> pieces(worldSize);
  for (int rank = 0; rank < worldSize; ++rank) {
    pieces[rank] = {spanFor(buffers, rank).data, spanFor(buffers, rank).bytes};
  }
  return pieces;
}

void inNccl(const GpuCall& on, const Rearrangement& call, NcclExchange& exchange) {
  using Shape = WireBuffers::Shape;
  const MoveSpec& spec = call.spec;
  const int ranks = on.group.worldSize;
  const bool gathersEvenly = spec.kind == Operator::kAllGather && spec.isEven(ranks);
  if (spec.kind == Operator::kUnevenAllToAll) {
    exchange.compareSplits(on.resources.checksums, termOfSplits(call, on.group.rank));
  } else if (spec.whole == 0) {
    return;
  }
  CudaCompute compute(on.stream);
  const WireBuffers sent(call.sent, spec.codec, spec.reduces() ? Shape::kJoined : Shape::kFlat,
                         on.memory);
  const WireBuffers received(call.received, spec.codec,
                             gathersEvenly ? Shape::kJoined : Shape::kFlat, on.memory);
  const std::vector<Piece> outgoing = piecesOf(sent, ranks);
  std::vector<Piece> incoming = piecesOf(received, ranks);
  sent.fill(compute, on.resources.scratch);
  if (spec.reduces()) {
    exchange.reduceScatter(outgoing[0].data, incoming[0].data,
                           {.count = spec.longest, .dtype = spec.dtype, .op = spec.op});
  } else if (gathersEvenly) {
    exchange.allGatherEvenly(outgoing[0], incoming[0].data);
  } else if (spec.kind == Operator::kBroadcast) {
    const auto root = std::ranges::max_element(incoming, {}, &Piece::bytes);
    exchange.broadcast(outgoing[0].data, *root, static_cast<int>(root - incoming.begin()));
  } else {
    exchange.allToAll(outgoing, incoming, ReadInPlace::kNo);
  }
  deliver(on, call, received);
}

}  // namespace

void Rearrangement::queueOnGpu(const GpuCall& on) const {
  const auto poison = [&] { on.poisonIfFailed(output); };
  switch (method) {
    case MoveMethod::kStaged:
      on.inSteps(poison, [&](const Steps& steps) { runInSteps(steps); });
      break;
    case MoveMethod::kWhole:
      on.overNccl(poison, [&](NcclExchange& exchange) { inNccl(on, *this, exchange); });
      break;
    case MoveMethod::kPushed:
    case MoveMethod::kStreamed:
      overHeaps(on, *this);
      break;
  }
}

}  // namespace car
