"""Lets vLLM's wheel for CUDA run a model on CPU ranks.

It keeps the CUDA platform with its defaults, its communicator, its layers and its compile passes.
Only the device, and the kernels that have no CPU form, are replaced.
"""

import ctypes
import importlib
import shutil
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

import reference_blocks


def driver_stub():
    """The toolkit's stand-in for the driver, to which vLLM's kernels can be linked."""
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    return toolkit / "lib64/stubs/libcuda.so"


def select(kind):
    """Imports vLLM such that it detects that platform. Its CUDA wheel has the others' classes."""
    execute = SourceFileLoader.exec_module
    found = _hopper_on_cpu if kind == "cuda" else lambda: "vllm.platforms.cpu.CpuPlatform"

    # Some releases detect their platform before `import vllm` has returned.
    def execute_and_select(loader, module):
        execute(loader, module)
        if module.__name__ == "vllm.platforms":
            probes = module.builtin_platform_plugins
            probes.update(dict.fromkeys(probes, lambda: None) | {kind: found})

    if kind == "cuda":
        ctypes.CDLL(driver_stub())
    with mock.patch.object(SourceFileLoader, "exec_module", execute_and_select):
        importlib.import_module("vllm.platforms")


def _hopper_on_cpu():
    from vllm.platforms.cuda import CudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "device_count": 8,
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100",
        "get_device_total_memory": 80 * 2**30,
        "graph_pool_handle": (0, 1),
        "is_arch_support_pdl": False,
        "is_pin_memory_available": False,
        "num_compute_units": 132,
        "support_deep_gemm": False,
    }
    for name, answer in answers.items():
        setattr(CudaPlatform, name, staticmethod(lambda *_, answer=answer, **__: answer))
    CudaPlatform.device_type, CudaPlatform.dispatch_key = "cpu", "CPU"
    CudaPlatform.dist_backend = "gloo"
    return "vllm.platforms.cuda.CudaPlatform"


def inspecting_here():
    """While it lasts, vLLM inspects a model's class here. A new process would find no platform."""
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job())


def groups_on_the_cpu():
    """While it lasts, new groups get the CPU as their device."""
    from vllm.platforms import current_platform

    return mock.patch.object(type(current_platform), "is_cuda_alike", return_value=False)


def attend(layer, query, key, value, *_, output, **__):
    """Causal attention over one whole sequence, in place of a backend's `forward`."""
    heads = (each.transpose(0, 1)[None] for each in (query, key, value))
    result = functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    output.copy_(result[0].transpose(0, 1))


def _cast(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def _quantize_rows(result, input, scale, scale_ub):
    scale.copy_(input.float().abs().amax(-1, keepdim=True) / 448)
    result.copy_(_cast(input, scale))


def _quantize_whole(result, input, scale):
    scale.copy_(input.float().abs().max() / 448)
    result.copy_(_cast(input, scale))


def _quantize_groups(input, output_q, output_s, group_size, eps, low, high, ue8m0, *_):
    groups = input.float().unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(-1) / 448
    output_s.copy_(scales.log2().ceil().exp2() if ue8m0 else scales)
    output_q.copy_(_cast(groups, output_s[..., None]).flatten(-2))


def _quantize_packed(input, output_q, output_s_packed, group_size, *_):
    codes, scales = reference_blocks.quantize(input, "fp8_ue8m0")
    output_q.copy_(codes)
    output_s_packed.copy_(reference_blocks.packed(scales).view(torch.int32)[:, : len(input)].T)


def _quantize_statically(result, input, scale, group_shape=None):
    result.copy_(_cast(input, scale))


def _scaled_mm(out, a, b, a_scales, b_scales, bias):
    out.copy_((a.float() * a_scales) @ (b.float() * b_scales.flatten()))


def _silu_and_mul(result, input):
    gates, values = input.float().chunk(2, -1)
    result.copy_(functional.silu(gates) * values)


def _embed(out, ids, weight, first, end, *_):
    is_own = (first <= ids) & (ids < end)
    out.copy_(weight[(ids - first) * is_own] * is_own[:, None])


def _route(weights, chosen, _, logits, renormalize, *__):
    best, indices = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    chosen.copy_(indices)


def _add_up(input, output, *_):
    output.copy_(input.float().sum(1))


def quantize_to_nvfp4(input, input_scale, is_sf_swizzled_layout, *, output, output_scale):
    codes, scales = reference_blocks.quantize(input.cpu(), "nvfp4", input_scale.cpu())
    scales = reference_blocks.swizzled(scales) if is_sf_swizzled_layout else scales
    output.copy_(codes)
    output_scale.copy_(scales.view(output_scale.dtype))


def add_kernels():
    """Gives the CPU a form of those of vLLM's kernels that the tests' models call."""
    kernels = {
        "cutlass_scaled_mm": _scaled_mm,
        "dynamic_per_token_scaled_fp8_quant": _quantize_rows,
        "dynamic_scaled_fp8_quant": _quantize_whole,
        "per_token_group_fp8_quant": _quantize_groups,
        "per_token_group_fp8_quant_packed": _quantize_packed,
        "silu_and_mul": _silu_and_mul,
        "static_scaled_fp8_quant": _quantize_statically,
        "vocab_parallel_embedding": _embed,
    }
    for name, kernel in kernels.items():
        if hasattr(torch.ops._C, name):
            torch.library.impl(f"_C::{name}", "CPU", kernel)
    torch.library.impl("_C::scaled_fp4_quant.out", "CPU", quantize_to_nvfp4)
    torch.library.impl("_moe_C::topk_softmax", "CPU", _route)
    torch.library.impl("_moe_C::moe_sum", "CPU", _add_up)


def score_experts(gate, hidden_states):
    """In place of the `forward` of a router's linear layer."""
    return functional.linear(hidden_states.float(), gate.weight.float()), None


def run_experts(experts, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """In place of `TritonExperts.apply`, which also ends by adding up the weighed outputs."""
    up, down = w1[topk_ids].float(), w2[topk_ids].float()
    gates, values = torch.einsum("tkih,th->tki", up, hidden_states.float()).chunk(2, -1)
    outputs = torch.einsum("tkhi,tki->tkh", down, functional.silu(gates) * values)
    experts.moe_sum((outputs * topk_weights[..., None]).to(output.dtype), output.fill_(torch.nan))
