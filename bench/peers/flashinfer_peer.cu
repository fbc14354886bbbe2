// A C entry point to FlashInfer's allreduce, alone or with residual and RMSNorm, one to that of
// its experts, and one to its activation.

#include <array>

#include <flashinfer/activation.cuh>
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>

namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;

using Parameters = fusion::AllReduceFusionParams<__nv_bfloat16>;
using Pattern = fusion::AllReduceFusionPattern;

template <Pattern kPattern, int kRanks>
cudaError_t launch(Parameters parameters, bool inFloat32) {
  const auto launcher =
      inFloat32 ? fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, kRanks, true>
                : fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, kRanks, false>;
  parameters.pattern = kPattern;
  return launcher(parameters, true);
}

template <int kRanks>
cudaError_t launch(const Parameters& parameters, bool inFloat32) {
  return parameters.norm_out == nullptr
             ? launch<Pattern::kAllReduce, kRanks>(parameters, inFloat32)
             : launch<Pattern::kARResidualRMSNorm, kRanks>(parameters, inFloat32);
}

__device__ __forceinline__ float silu(const float& value) {
  return value / (1 + __expf(-value));
}

}  // namespace

/// `tensors` are the gates and values, and the result. A thread takes one vector.
extern "C" int siluMul(void** tensors, int rows, int width, cudaStream_t stream) {
  constexpr int kThreads = 256;
  constexpr int kLanes = 8;
  const uint32_t split = ((width / kLanes) + kThreads - 1) / kThreads;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(rows * split), dim3(kThreads), 0, stream, &overlap, 1};
  return cudaLaunchKernelEx(
      &config, flashinfer::activation::act_and_mul_split_kernel<__nv_bfloat16, silu, kLanes, 1>,
      static_cast<__nv_bfloat16*>(tensors[1]), static_cast<const __nv_bfloat16*>(tensors[0]), width,
      split);
}

/// `tensors` are the workspace, input, sum, residual, weight, normed and residual_out. Either the
/// sum or the last four are null.
extern "C" int allreduce(void** tensors, int rank, int worldSize, int rows, int width, float eps,
                         bool oneShot, bool inFloat32, bool admitsEarly, cudaStream_t stream) {
  Parameters parameters{};
  parameters.nranks = worldSize;
  parameters.rank = rank;
  parameters.size = rows * width;
  parameters.hidden_dim = width;
  parameters.workspace = static_cast<void**>(tensors[0]);
  parameters.allreduce_in = tensors[1];
  parameters.allreduce_out = tensors[2];
  parameters.residual_in = tensors[3];
  parameters.rms_gamma = tensors[4];
  parameters.norm_out = tensors[5];
  parameters.residual_out = tensors[6];
  parameters.rms_eps = eps;
  parameters.use_oneshot = oneShot;
  parameters.stream = stream;
  parameters.trigger_completion_at_end = !admitsEarly;
  if (worldSize == 2) {
    return launch<2>(parameters, inFloat32);
  }
  return worldSize == 4 ? launch<4>(parameters, inFloat32) : launch<8>(parameters, inFloat32);
}

/// `tensors` are the workspace, the experts' outputs, rows, weights and shared output, and then the
/// residual, weight, normed and residual_out.
extern "C" int experts(void** tensors, int rank, int worldSize, int tokens, int width, int choices,
                       float eps, cudaStream_t stream) {
  namespace moe = flashinfer::trtllm_moe_allreduce_fusion;
  moe::MoeFinalizeAllReduceFusionParams<__nv_bfloat16> parameters{};
  parameters.nranks = worldSize;
  parameters.rank = rank;
  parameters.size = tokens * width;
  parameters.hidden_dim = width;
  parameters.top_k = choices;
  parameters.workspace = static_cast<void**>(tensors[0]);
  parameters.allreduce_in = tensors[1];
  parameters.expanded_idx_to_permuted_idx = static_cast<int32_t*>(tensors[2]);
  parameters.expert_scale_factor = tensors[3];
  parameters.shared_expert_output = tensors[4];
  parameters.residual_in = tensors[5];
  parameters.rms_gamma = tensors[6];
  parameters.norm_out = tensors[7];
  parameters.residual_out = tensors[8];
  parameters.rms_eps = eps;
  parameters.stream = stream;
  const auto among = [&](auto ranks) {
    return moe::moefinalize_allreduce_fusion_kernel_launcher<__nv_bfloat16, decltype(ranks)::value,
                                                             true, true, false, float>(parameters,
                                                                                       true);
  };
  if (worldSize == 2) {
    return among(std::integral_constant<int, 2>{});
  }
  return worldSize == 4 ? among(std::integral_constant<int, 4>{})
                        : among(std::integral_constant<int, 8>{});
}
