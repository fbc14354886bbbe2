// A C entry point to vLLM's two kernels, with the choice of kernel and grid left to the caller.

#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

namespace {

template <int kRanks>
auto kernelFor(bool oneShot) {
  return oneShot ? vllm::cross_device_reduce_1stage<nv_bfloat16, kRanks>
                 : vllm::cross_device_reduce_2stage<nv_bfloat16, kRanks>;
}

}  // namespace

/// `pointers` are a table on the GPU of all ranks' inputs, the output, and each rank's workspace.
extern "C" int allreduce(void** pointers, int rank, int worldSize, int vectors, bool oneShot,
                         int blocks, int threads, cudaStream_t stream) {
  vllm::RankSignals workspaces{};
  for (int peer = 0; peer < worldSize; ++peer) {
    workspaces.signals[peer] = static_cast<vllm::Signal*>(pointers[2 + peer]);
  }
  const auto kernel = worldSize == 2   ? kernelFor<2>(oneShot)
                      : worldSize == 4 ? kernelFor<4>(oneShot)
                                       : kernelFor<8>(oneShot);
  kernel<<<blocks, threads, 0, stream>>>(static_cast<vllm::RankData*>(pointers[0]), workspaces,
                                         workspaces.signals[rank],
                                         static_cast<nv_bfloat16*>(pointers[1]), rank, vectors);
  return cudaGetLastError();
}
