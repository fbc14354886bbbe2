#include "car/linear.h"

#include "communicator/engine.h"
#include "compute/cpu_compute.h"
#include "operators/allreduce/chunks.h"
#include "operators/checks.h"
#include "operators/linear/linear.h"

namespace car {
namespace {

void runOnCpu(const Linear& call) {
  call.gemm.requireCpuGemm();
  CpuCompute compute;
  call.gemm.runOnCpu(compute, {.borrow = borrowOnHost, .read = {}}, call.sum.output.data);
  if (call.sum.bias) {
    const size_t bytes = std::min(call.sum.output.bytes(), kMiB);
    const Borrowed room = borrowOnHost(bytes);
    addBias(call.sum, compute,
            {.data = nullptr, .bias = room.get(), .codes = nullptr, .bytes = bytes});
  }
}

}  // namespace

void localLinear(Device device, const Matrix& input, const Matrix& weight, const TensorView& output,
                 const LinearOptions& options, Stream stream, const Borrow& borrow) {
  if (options.codec != Codec::kNone) {
    refuse("codec must be none, since a local linear call sends nothing");
  }
  const Linear call = checkedLinear(input, weight, output, options);
  if (device.type == DeviceType::kCpu) {
    runOnCpu(call);
    return;
  }
  computeOnGpu(device.index, stream, [&](Compute& /*compute*/) {
    if constexpr (CAR_HAS_CUDA != 0) {
      queueLocally(call, device.index, stream, borrow);
    }
  });
}

}  // namespace car
