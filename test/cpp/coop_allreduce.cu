#include <cooperative_groups.h>

#include "compute/launch.cuh"
#include "coop_allreduce.h"
#include "device/coop_step.cuh"
#include "device/header.cuh"
#include "device/push.cuh"
#include "operators/gpu_call.h"

namespace car::test {
namespace {

constexpr int kCapacity = 4;

template <CooperativeGroup Coop>
__device__ void sumOverRanks(const Group& group, const Coop& coop, const Signature& signature,
                             const Vector* input, Vector* output) {
  CoopStep step(group, coop);
  const PushSlots<kCapacity> slots(step);
  const uint32_t vectors = CoopAllreduce::kBlocks * coop.num_threads();
  const uint32_t index = (step.block() * coop.num_threads()) + step.thread();
  slots.sendToAll(true, (group.rank * vectors) + index, neverEmpty(input[index]));
  if (step.block() == 0) {
    HeaderExchange(step, signature).exchange();
  }
  std::array<float, 4> sums{};
  for (int rank = 0; rank < group.worldSize; ++rank) {
    const auto terms = std::bit_cast<std::array<float, 4>>(
        step.isPeer(rank) ? slots.receive(rank, (rank * vectors) + index) : input[index]);
    for (int i = 0; i < 4; ++i) {
      sums[i] += terms[i];
    }
  }
  output[index] = std::bit_cast<Vector>(sums);
  step.finish(FillOutput({reinterpret_cast<std::byte*>(output), vectors * 16}, DType::kFloat32));
}

// The first warp has no part in the step, like a GEMM's producer warp.
__global__ void coopKernel(CAR_PARAMETER Group group, Signature signature, const Vector* input,
                           Vector* output, bool inTile) {
  const auto tile =
      cooperative_groups::tiled_partition<kWarp>(cooperative_groups::this_thread_block());
  const uint32_t warp = threadIdx.x / kWarp;
  pdlWait();
  if (inTile && warp == 2) {
    sumOverRanks(group, tile, signature, input, output);
  } else if (!inTile && warp > 0) {
    sumOverRanks(group, WarpSpan{1, 2, 1}, signature, input, output);
  }
}

}  // namespace

void CoopAllreduce::queueOnGpu(const GpuCall& on) const {
  launch<coopKernel, kCapacity>({dim3(5, 6, 7), 3 * kWarp, on.stream, on.group.dependentLaunch},
                                on.group, on.signature, static_cast<const Vector*>(input),
                                static_cast<Vector*>(output), inTile);
}

}  // namespace car::test
