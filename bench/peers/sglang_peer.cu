// C entry points to the kernels of SGLang 1.0.1's custom allreduce, on bfloat16. The kernels are
// launched unchanged, with dependent launch, and the choice of kernel and grid is the caller's.

#include <array>

#include <distributed/custom_all_reduce.cuh>
#include <distributed/custom_all_reduce_rmsnorm.cuh>
#include <distributed/fused_all_reduce/push/residual_rms_norm.cuh>

namespace {

namespace plane = sglang::device::distributed;
namespace rows = sglang::device::distributed::push;

using Element = sglang::bf16_t;

constexpr uint32_t kLanes = 8;

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 blocks, int threads, cudaStream_t stream,
                   Arguments... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, dim3(threads), 0, stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class Body>
cudaError_t withRanks(int worldSize, const Body& body) {
  if (worldSize == 2) {
    return body.template operator()<2>();
  }
  return worldSize == 4 ? body.template operator()<4>() : body.template operator()<8>();
}

// `pointers` are this rank's counter, and then each rank's slots.
template <uint32_t kRanks>
plane::PushWorkSpace<kRanks> pushPlane(void** pointers, int slotBytes) {
  plane::PushWorkSpace<kRanks> workspace{{},
                                         static_cast<plane::EpochCounter*>(pointers[0]),
                                         nullptr,
                                         static_cast<uint32_t>(slotBytes)};
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    workspace.workspaces[rank] = static_cast<uint8_t*>(pointers[1 + rank]);
  }
  return workspace;
}

// SGLang's host code copies in this way on Hopper.
cudaError_t stage(void* to, const void* from, uint32_t vectors, cudaStream_t stream) {
  if (const size_t bytes = vectors * size_t{16}; bytes > (8 << 20)) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
  }
  return launch(sglang::memcpy_kernel<16>, (vectors + 127) / 128, 128, stream, to, from, vectors);
}

template <uint32_t kRanks, bool kRegistered>
auto pullKernel(bool twoShot) {
  using Vector = sglang::device::AlignedVector<sglang::packed_t<Element>, 4>;
  using Access = sglang::LoadStoreImpl<Vector, kRanks, kRegistered>;
  return twoShot ? sglang::all_reduce_2shot_pull_kernel<Access, Element, kRanks, true>
                 : sglang::all_reduce_1shot_pull_kernel<Access, Element, kRanks, true>;
}

template <uint32_t kRanks, uint32_t kNormWidth, uint32_t kCluster, class Input = rows::Load>
auto rowKernel(bool twoShot) {
  using Norm = rows::ResidualRMSNorm<kNormWidth>;
  return twoShot ? rows::fused_all_reduce_2shot<kRanks, kNormWidth, kCluster, true, false, false, 0,
                                                Input, Norm>
                 : rows::fused_all_reduce_1shot<kRanks, kNormWidth, kCluster, true, false, false, 1,
                                                Input, Norm>;
}

}  // namespace

/// `pointers` are the input, the output, and those of `pushPlane`.
extern "C" int push(void** pointers, uint32_t rank, int worldSize, uint32_t vectors, int slotBytes,
                    bool twoShot, int blocks, int threads, cudaStream_t stream) {
  return withRanks(worldSize, [&]<uint32_t kRanks>() {
    const sglang::AllReducePushParams<kRanks> task{pointers[0], pointers[1], vectors, rank,
                                                   pushPlane<kRanks>(pointers + 2, slotBytes)};
    return launch(twoShot ? sglang::all_reduce_2shot_push_kernel<Element, kRanks, true>
                          : sglang::all_reduce_1shot_push_kernel<Element, kRanks, true>,
                  blocks, threads, stream, task);
  });
}

/// `pointers` are the input, the output, a table on the GPU of all ranks' registered inputs, each
/// rank's semaphores, and each rank's staging area. Without the table, the input is staged. With
/// it, a two-shot works in place.
extern "C" int pull(void** pointers, uint32_t rank, int worldSize, uint32_t vectors, bool twoShot,
                    int blocks, int threads, cudaStream_t stream) {
  return withRanks(worldSize, [&]<uint32_t kRanks>() {
    sglang::AllReducePullParams<kRanks> task{
        pointers[1], vectors, rank, static_cast<void* const*>(pointers[2]), {}};
    for (uint32_t peer = 0; peer < kRanks; ++peer) {
      task.ws.semaphores[peer] = static_cast<plane::Semaphore*>(pointers[3 + peer]);
      task.ws.workspaces[peer] = static_cast<uint8_t*>(pointers[3 + kRanks + peer]);
    }
    if (pointers[2] != nullptr) {
      return launch(pullKernel<kRanks, true>(twoShot), blocks, threads, stream, task);
    }
    void* staging = task.ws.workspaces[rank];
    cudaError_t status = stage(staging, pointers[0], vectors, stream);
    if (status == cudaSuccess) {
      status = launch(pullKernel<kRanks, false>(twoShot), blocks, threads, stream, task);
    }
    return status == cudaSuccess && twoShot ? stage(pointers[1], staging, vectors, stream) : status;
  });
}

/// The norm with a grid of any size, which SGLang itself chooses only on some AMD GPUs. `pointers`
/// are the input, the residual, the weight, both outputs, partial sums, and those of `pushPlane`.
extern "C" int normOnGrid(void** pointers, uint32_t rank, int worldSize, uint32_t tokens,
                          uint32_t width, float eps, int slotBytes, bool twoShot, int blocks,
                          int threads, cudaStream_t stream) {
  return withRanks(worldSize, [&]<uint32_t kRanks>() {
    const sglang::AllReduceRMSNormParams<kRanks> task{pointers[0],
                                                      pointers[1],
                                                      pointers[2],
                                                      pointers[3],
                                                      pointers[4],
                                                      tokens,
                                                      width / kLanes,
                                                      (tokens + kRanks - 1) / kRanks,
                                                      rank,
                                                      eps,
                                                      1.0F / static_cast<float>(width),
                                                      static_cast<uint64_t*>(pointers[5]),
                                                      pushPlane<kRanks>(pointers + 6, slotBytes)};
    return launch(twoShot
                      ? sglang::all_reduce_rmsnorm_2shot_push_kernel<Element, kRanks, 256, 4, true>
                      : sglang::all_reduce_rmsnorm_1shot_push_kernel<Element, kRanks, true>,
                  blocks, threads, stream, task);
  });
}

/// The norm with a cluster of 1 or 4 blocks for each row, whose width is 4096 or 8192. It takes the
/// pointers of `normOnGrid`.
extern "C" int normByRows(void** pointers, uint32_t rank, int worldSize, uint32_t tokens,
                          uint32_t width, float eps, int slotBytes, bool twoShot, int cluster,
                          cudaStream_t stream) {
  const auto at = [&](int index) { return static_cast<Element*>(pointers[index]); };
  return withRanks(worldSize, [&]<uint32_t kRanks>() {
    const auto withWidth = [&]<uint32_t kWidth>() {
      const rows::PushParams<kRanks, rows::Load, rows::ResidualRMSNorm<kWidth>> task{
          {at(0)},
          {at(3), at(1), at(4), at(2), eps},
          pushPlane<kRanks>(pointers + 6, slotBytes),
          rank};
      return launch(cluster == 1 ? rowKernel<kRanks, kWidth, 1>(twoShot)
                                 : rowKernel<kRanks, kWidth, 4>(twoShot),
                    dim3(tokens, cluster), kWidth / kLanes / cluster, stream, task);
    };
    return width == 4096 ? withWidth.template operator()<4096>()
                         : withWidth.template operator()<8192>();
  });
}

/// The experts' sum of 8 rows with its norm, with a cluster of 1, 2 or 4 blocks for each token. The
/// width is 4096 or 7168. `pointers` are the experts' outputs, rows, weights and shared output, the
/// residual, the weight, both outputs, and those of `pushPlane`.
extern "C" int experts(void** pointers, uint32_t rank, int worldSize, uint32_t tokens,
                       uint32_t width, float eps, int slotBytes, bool twoShot, int cluster,
                       cudaStream_t stream) {
  const auto at = [&](int index) { return static_cast<Element*>(pointers[index]); };
  return withRanks(worldSize, [&]<uint32_t kRanks>() {
    const auto withWidth = [&]<uint32_t kWidth>() {
      using Input = rows::FinalizeSum<kWidth, 8, float, rows::SharedExpertMode::ADD>;
      const rows::PushParams<kRanks, Input, rows::ResidualRMSNorm<kWidth>> task{
          {at(0), static_cast<int32_t*>(pointers[1]), static_cast<float*>(pointers[2]), at(3),
           nullptr},
          {at(6), at(4), at(7), at(5), eps},
          pushPlane<kRanks>(pointers + 8, slotBytes),
          rank};
      const std::array kernels{rowKernel<kRanks, kWidth, 1, Input>(twoShot),
                               rowKernel<kRanks, kWidth, 2, Input>(twoShot),
                               rowKernel<kRanks, kWidth, 4, Input>(twoShot)};
      return launch(kernels.at(cluster / 2), dim3(tokens, cluster), kWidth / kLanes / cluster,
                    stream, task);
    };
    return width == 4096 ? withWidth.template operator()<4096>()
                         : withWidth.template operator()<7168>();
  });
}
