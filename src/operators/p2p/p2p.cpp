#include "operators/p2p/p2p.h"

#include "exchange/shm_channels.h"

namespace car {
namespace {

Message messageOf(Operator kind, const TensorView& view, int peer, const char* argument,
                  Member self) {
  checkRank(peer, argument, self);
  const Layout tensor(view, kind == Operator::kSend ? "input" : "output", Layout::Moved{});
  if (kind == Operator::kRecv) {
    checkWritable(tensor, "output");
  }
  return {tensor, {kind, tensor.count, view.dtype, tagOf(view), peer}};
}

void checkIsOther(int peer, Member self) {
  if (peer == self.rank) {
    refuse("peer is this rank, ", peer, ", which would wait for itself; use sendrecv");
  }
}

}  // namespace

PointToPoint checkedSend(const TensorView& input, int peer, Member self) {
  checkIsOther(peer, self);
  return {{messageOf(Operator::kSend, input, peer, "peer", self), std::nullopt}};
}

PointToPoint checkedRecv(const TensorView& output, int peer, Member self) {
  checkIsOther(peer, self);
  return {{std::nullopt, messageOf(Operator::kRecv, output, peer, "peer", self)}};
}

PointToPoint checkedSendRecv(const TensorView& input, int dst, const TensorView& output, int src,
                             Member self) {
  const Message sent = messageOf(Operator::kSend, input, dst, "dst", self);
  const Message received = messageOf(Operator::kRecv, output, src, "src", self);
  if ((dst == self.rank) != (src == self.rank)) {
    refuse("dst is ", dst, " and src is ", src, "; if one is this rank, the other must be too");
  }
  if (dst == self.rank && sent.tensor.count != received.tensor.count) {
    refuse("shape must have as many elements as input, for a rank that sends to itself");
  }
  if (received.tensor.overlaps(sent.tensor)) {
    refuse("output overlaps input; pass separate tensors");
  }
  return {{sent, received}, dst == self.rank};
}

CallPlan PointToPoint::plan(const Topology& topology) const {
  return {{},
          topology.device == DeviceType::kCpu || isToSelf ? Route::kCustom : Route::kNccl,
          messages.sent ? messages.sent->tensor.bytes() : 0};
}

void PointToPoint::runOnCpu(const CpuCall& on) const {
  on.channels.transfer(messages, on.refusals);
}

}  // namespace car
