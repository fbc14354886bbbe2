// A send, a receive, or both at once. On GPUs, NCCL carries them.
#pragma once

#include "exchange/message.h"
#include "operators/checks.h"
#include "operators/descriptor.h"

namespace car {

struct PointToPoint {
  CallPlan plan(const Topology& topology) const;
  void runOnCpu(const CpuCall& on) const;
  void queueOnGpu(const GpuCall& on) const;

  Messages messages;
  bool isToSelf = false;
};

PointToPoint checkedSend(const TensorView& input, int peer, Member self);
PointToPoint checkedRecv(const TensorView& output, int peer, Member self);
PointToPoint checkedSendRecv(const TensorView& input, int dst, const TensorView& output, int src,
                             Member self);

}  // namespace car
