"""The vLLM plug-in's fusions, in the installed vLLM's own models and compiler."""

import collections
import contextlib
import functools
import importlib
import os
from unittest import mock

import pytest
import torch
from torch.nn import functional

import reference
import reference_blocks
import vllm_without_gpu
from reference import calls_of, inputs
from vllm_ranks import engine_config, groups, on_two_ranks, own, save_random_weights, variables

NORM, FP8, LINEAR = "allreduce_rmsnorm", "allreduce_rmsnorm_fp8", "linear_rmsnorm"
EXPERTS, NVFP4 = "car_moe_allreduce_rmsnorm", "allreduce_rmsnorm_nvfp4"
ANY_NORM = "with experts or without"
WIDTH = 256


@contextlib.contextmanager
def running(ctx, config):
    """Sets up what vLLM's worker does before it loads a model. Yields our communicator."""
    import vllm.ir

    torch.compiler.reset()
    with (
        groups(ctx, config) as tp,
        config.kernel_config.ir_op_priority.set_priority(),
        vllm.ir.enable_torch_wrap(config.compilation_config.ir_enable_torch_wrap),
    ):
        yield tp.device_communicator.car


def step(config, model, *args, **options):
    """Returns the result, and how often the operators of the plug-in and of mylib ran."""
    from vllm.forward_context import set_forward_context

    def run():
        with torch.inference_mode(), set_forward_context(None, config):
            return model(*args, **options)

    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = run()
    names = (event.name.partition("::") for event in profile.events())
    return result, collections.Counter(name for space, _, name in names if "mylib" in space)


def load(config):
    """vLLM's model, with attention that needs no engine around it."""
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.workspace import init_workspace_manager

    from _mylib_vllm import layers

    model = get_model(vllm_config=config)
    layers.adapt(model, config)
    init_workspace_manager(device := next(model.parameters()).device)
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "impl"):
            layer.impl.forward = vllm_without_gpu.attend
        elif device.type == "cpu":
            experts = layer.routed_experts.quant_method.moe_kernel.fused_experts
            experts.apply = functools.partial(vllm_without_gpu.run_experts, experts)
            if layer.gate is not None:
                layer.gate.forward = functools.partial(vllm_without_gpu.score_experts, layer.gate)
    return model


def assert_generates(ctx, config, expected, tolerance=0.02):
    """`expected` has the operators' counts for each number of tokens. The first is the largest."""
    whole = save_random_weights(config.model_config.model)
    (right,) = whole(torch.arange(max(expected))[None] + 9).logits
    with running(ctx, config) as car:
        model = load(config)
        for count, operators in expected.items():
            tokens = torch.arange(count, device=ctx.device)
            before = calls_of(car)
            hidden, ran = step(config, model, input_ids=tokens + 9, positions=tokens)
            ran[ANY_NORM] = ran[NORM] + ran[EXPERTS]
            assert {name: ran[name] for name in operators} == operators, ran
            # The embedding and each layer's two halves are summed once, in each of two steps.
            assert "MAX_BYTES" in str(os.environ) or calls_of(car) - before == 2 * 5
            logits = model.compute_logits(hidden).float().cpu()
            assert (logits - right[:count]).norm() / right[:count].norm() < tolerance


def model_config(kind="Llama", sizes=None, **options):
    kernels = {"attention_backend": "TRITON_ATTN", "kernel_config": {"moe_backend": "triton"}}
    return engine_config(kind, sizes, **kernels, **options)


# Newer releases take Llama from Transformers, and have a Qwen3 of their own.
DENSE = ["Llama", "Qwen3"]


@on_two_ranks(cases=[*DENSE, "Gemma2"])
def test_each_allreduce_is_fused_with_its_norm(ctx, kind):
    # Gemma scales its embedding before the first norm.
    fused = {NORM: 4, "car_allreduce": 1} if kind == "Gemma2" else {NORM: 5, "car_allreduce": 0}
    assert_generates(ctx, model_config(kind), {40: fused, 1: fused})


@on_two_ranks(cases=["Qwen3Moe", "Qwen2Moe"])
def test_the_experts_outputs_are_added_up_in_the_allreduce(ctx, kind):
    """Qwen2 has a shared expert too."""
    sizes = {"shared_expert_intermediate_size": 128} if kind == "Qwen2Moe" else {}
    fused = {EXPERTS: 2, NORM: 3, "car_allreduce": 0}
    assert_generates(ctx, model_config(kind, sizes), {40: fused, 1: fused})
    with variables(MYLIB_VLLM_MAX_BYTES=4 * WIDTH * 2):
        assert_generates(ctx, model_config(kind, sizes), {5: {EXPERTS: 0}, 4: fused})


@on_two_ranks(cases=["Qwen2", "Mixtral"])
def test_models_from_transformers_are_fused_too(ctx, kind):
    """No other test has these models, since vLLM may leave their classes changed."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 4} if kind == "Mixtral" else {}
    fused, config = {ANY_NORM: 5}, model_config(kind, sizes, model_impl="transformers")
    assert_generates(ctx, config, {40: fused, 1: fused})


@on_two_ranks(cases=DENSE)
def test_an_fp8_model_gets_its_quantization_fused(ctx, kind):
    fused, config = {FP8: 4, NORM: 1}, model_config(kind, quantization="fp8")
    assert_generates(ctx, config, {40: fused, 1: fused}, tolerance=0.15)


@on_two_ranks(cases=[*DENSE, "bias", "kernels"])
def test_small_batches_run_on_our_linear_operators(ctx, case):
    """Only rank 0 adds a row-parallel layer's bias, so the ranks then fuse differently."""
    from _mylib_vllm import operators

    options = {"compilation_config": {"custom_ops": ["+silu_and_mul"]}} if case == "kernels" else {}
    joined = 2 if case == "bias" and ctx.rank == 0 else 4
    small = {LINEAR: joined, NORM: 5 - joined, "car_local_linear": 8 - joined}
    large = {LINEAR: 0, NORM: 5, "car_local_linear": 0, "local_linear": 0}
    fused = operators.private.linear_as_allreduce_rmsnorm
    with variables(MYLIB_VLLM_LINEAR=1), mock.patch.object(fused, "default", wraps=fused.default):
        kind = case if case in DENSE else "Llama"
        config = model_config(kind, {"attention_bias": case == "bias"}, **options)
        assert_generates(ctx, config, {33: large, 32: small, 1: small})
        activations = [call.kwargs["activation"] for call in fused.default.call_args_list]
    assert activations.count("silu_mul") == len(activations) * 2 // joined


@on_two_ranks
def test_a_large_batch_gets_torchs_gemm_if_its_shape_can_be_named(ctx):
    from torch.fx.experimental.proxy_tensor import make_fx

    from _mylib_vllm import operators, passes

    x, *layer = (reference.random(shape).to(ctx.device) for shape in [(3, 40, 16), (8, 16), (8,)])

    def products(linear, x):
        return [linear(each, *layer) for each in (x[0], x[1:, 1:])]

    ours = functools.partial(products, operators.local_linear)
    traced = make_fx(lambda x: ours(x), tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)
    passes.LargeBatchPass()(traced.graph)
    traced.recompile()
    targets = [node.target for node in traced.graph.nodes]
    assert targets.count(torch.ops.aten.addmm.default) == targets.count(operators.local_linear) == 1
    torch.testing.assert_close(traced(x), products(functional.linear, x))


@on_two_ranks
def test_fused_calls_above_the_limit_are_summed_by_vllm(ctx):
    from _mylib_vllm.communicator import VllmCommunicator

    theirs = {"autospec": True, "side_effect": VllmCommunicator.all_reduce}
    with (
        variables(MYLIB_VLLM_LINEAR=1, MYLIB_VLLM_MAX_BYTES=4 * WIDTH * 2),
        mock.patch.object(VllmCommunicator, "all_reduce", **theirs) as all_reduce,
    ):
        assert_generates(ctx, model_config(), {40: {NORM: 5}, 5: {LINEAR: 4}, 4: {LINEAR: 4}})
    tokens = [call.args[1].numel() // WIDTH for call in all_reduce.call_args_list]
    assert tokens == [40] * 10 + [5] * 10


@on_two_ranks
def test_fusing_can_be_switched_off(ctx):
    with variables(MYLIB_VLLM_FUSE=0):
        assert_generates(ctx, model_config(), {40: {NORM: 0, "car_allreduce": 5}})


def normed(rows, weight, eps=1e-6):
    return functional.rms_norm(rows.double(), weight.shape, weight.double(), eps)


@on_two_ranks(cases=["+quant_fp8", "-quant_fp8"])
def test_each_kind_of_fp8(ctx, custom_op):
    from vllm.compilation.decorators import support_torch_compile
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    @support_torch_compile(dynamic_arg_dims={"x": 0, "residual": 0})
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.norm = RMSNorm(WIDTH, dtype=torch.bfloat16)
            self.scale = torch.tensor([0.02])
            by_column = {"column_major_scales": True}
            self.kinds = torch.nn.ModuleList(
                [
                    QuantFP8(True, GroupShape.PER_TENSOR),
                    QuantFP8(False, GroupShape.PER_TOKEN),
                    QuantFP8(False, GroupShape(1, 128), use_ue8m0=False, **by_column),
                    # Our operator has no scales like those of these three.
                    QuantFP8(False, GroupShape(1, 128), use_ue8m0=False),
                    QuantFP8(False, GroupShape(1, 128), use_ue8m0=True, **by_column),
                    QuantFP8(False, GroupShape.PER_TENSOR),
                ]
            )

        def forward(self, x, residual):
            results = []
            for n, kind in enumerate(self.kinds):
                y, h = self.norm(tensor_model_parallel_all_reduce(x * (n + 1)), residual.clone())
                results += [*kind(y, self.scale if n == 0 else None), h]
            return results

    config = engine_config(compilation_config={"custom_ops": [custom_op]})
    xs, residual = inputs(ctx, (7, WIDTH), torch.bfloat16), reference.random((7, WIDTH)).bfloat16()
    weight = reference.random((WIDTH,), seed=3).bfloat16()
    with running(ctx, config), ctx.device:
        model = Model(vllm_config=config)
        model.norm.weight.copy_(weight)
        results, ran = step(config, model, own(ctx, xs), residual.to(ctx.device))
    # Written out, the quantization of groups has steps that the pass does not know.
    assert (ran[FP8], ran[NORM]) == ((3, 3) if custom_op == "+quant_fp8" else (2, 4))
    for n in range(6):
        codes, scales, h = (each.cpu() for each in results[3 * n : 3 * n + 3])
        reference.assert_same_bits(h, reference.reduce([x * (n + 1) for x in xs]) + residual)
        assert scales.dim() < 2 or scales.stride(0) == (2 if n == 3 else 1)
        blocks = codes.double().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
        right = normed(h, weight).clamp(*([-8.96, 8.96] if n == 0 else [-1e9, 1e9]))
        torch.testing.assert_close(blocks.flatten(-2), right, rtol=0.07, atol=1e-3)


@on_two_ranks
def test_nvfp4_in_both_layouts(ctx):
    from vllm._custom_ops import scaled_fp4_quant
    from vllm.compilation.decorators import support_torch_compile
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.layernorm import RMSNorm

    @support_torch_compile(dynamic_arg_dims={"x": 0, "residual": 0})
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.norm = RMSNorm(WIDTH, dtype=torch.bfloat16)
            self.scale = torch.tensor(64.0)

        def forward(self, x, residual):
            results = []
            for n in range(2):
                y, h = self.norm(tensor_model_parallel_all_reduce(x * (n + 1)), residual.clone())
                results += [*scaled_fp4_quant(y, self.scale, is_sf_swizzled_layout=n == 1), h]
            return results

    xs, residual = inputs(ctx, (7, WIDTH), torch.bfloat16), reference.random((7, WIDTH)).bfloat16()
    with running(ctx, config := engine_config()), ctx.device:
        results, ran = step(
            config, Model(vllm_config=config), own(ctx, xs), residual.to(ctx.device)
        )
    assert (ran[NVFP4], ran[NORM]) == (2, 0)
    for n in range(2):
        codes, scales, h = (each.cpu() for each in results[3 * n : 3 * n + 3])
        reference.assert_same_bits(h, reference.reduce([x * (n + 1) for x in xs]) + residual)
        y = normed(h, torch.ones(WIDTH)).bfloat16()
        right = reference_blocks.quantize(y, "nvfp4", torch.tensor(64.0))
        assert (codes != right[0]).float().mean() < 0.01
        right_scales = reference_blocks.swizzled(right[1]) if n == 1 else right[1]
        torch.testing.assert_close(scales.float(), right_scales.float(), rtol=2**-3, atol=0)


@on_two_ranks
def test_fp8_with_deepgemms_packed_scales(ctx):
    from vllm.compilation.decorators import support_torch_compile
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    def quantize(y):
        return fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm(y, 128, use_ue8m0=True)

    @support_torch_compile(dynamic_arg_dims={"x": 0, "residual": 0})
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.norm = RMSNorm(640, dtype=torch.bfloat16)

        def forward(self, x, residual):
            y, h = self.norm(tensor_model_parallel_all_reduce(x), residual.clone())
            return *quantize(y), h

    with running(ctx, config := engine_config()), ctx.device:
        model = Model(vllm_config=config)
        for tokens in (7, 4, 1):
            with torch.device("cpu"):
                xs = inputs(ctx, (tokens, 640), torch.bfloat16)
                residual = reference.random((tokens, 640)).bfloat16()
            (codes, scales, h), ran = step(config, model, own(ctx, xs), residual.to(ctx.device))
            assert (ran["allreduce_rmsnorm_packed_fp8"], ran[NORM]) == (1, 0)
            right, right_scales = quantize(normed(h, torch.ones(640)).bfloat16())
            assert (codes.float() != right.float()).float().mean() < 0.01
            assert torch.equal(scales, right_scales)
            assert tokens == 1 or scales.stride() == right_scales.stride()


@on_two_ranks(cases=["fused_allreduce_rms_norm", "fused_allreduce_gemma_rms_norm"])
def test_models_that_call_vllms_fused_functions(ctx, name):
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    from _mylib_vllm import layers

    is_gemma = "gemma" in name
    try:
        model = importlib.import_module(
            f"vllm.models.{'minimax_m3' if is_gemma else 'deepseek_v32'}.nvidia.model"
        )
    except ImportError as error:
        pytest.skip(f"vLLM cannot import the model here: {error}")
    xs, residual = inputs(ctx, (7, WIDTH), torch.bfloat16), reference.random((7, WIDTH)).bfloat16()
    weight = reference.random((WIDTH,), seed=3).bfloat16()
    with running(ctx, config := engine_config()):
        norm = (GemmaRMSNorm if is_gemma else RMSNorm)(WIDTH).to(ctx.device, torch.bfloat16)
        norm.weight.copy_(weight)
        layers.adapt(norm, config)
        (y, h), ran = step(
            config, getattr(model, name), own(ctx, xs), residual.to(ctx.device), norm
        )
    assert ran[NORM] == 1
    reference.assert_same_bits(h, reference.reduce(xs) + residual)
    torch.testing.assert_close(y.cpu(), normed(h.cpu(), weight.double() + is_gemma).bfloat16())
