"""The operators that the plug-in puts into vLLM's models and graphs.

They take vLLM's name for the group, and find the route and the codec when they run. So a cached
graph holds nothing that depends on the job. None has a gradient or changes an argument.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.runner.moe_runner import _moe_forward_shared

from _mylib_vllm import experts
from _mylib_vllm.fusions import SMALL_BATCH
from _mylib_vllm.opening import carriers
from mylib import _linear, _norm
from mylib._native import private, public

_library = torch.library.Library("_mylib_vllm", "FRAGMENT")

_NORM = "Tensor? residual, Tensor norm_weight, float eps"
_OPTIONS = "float weight_offset, str group_name"
# The type of a layer's name depends on the release of torch.
_OF_EXPERTS = torch.library.infer_schema(_moe_forward_shared, mutates_args=())[1:].split(")")[0]


def _normalize(fused: Any, *args: Any, group_name: str, **options: Any) -> tuple[Tensor, ...]:
    their_sum = functools.partial(torch.ops.vllm.all_reduce, group_name=group_name)
    return carriers[group_name].normalize(fused, *args, their_sum=their_sum, **options)


def _rmsnorm(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    return _normalize(public.car_allreduce_rmsnorm.default, *args, **options)


def _rmsnorm_fp8(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    *norm, scale = args
    return _normalize(public.car_allreduce_rmsnorm_fp8.default, *norm, scale=scale, **options)


def _fp8_shapes(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    *norm, scale = args
    return _norm._fp8_shapes(*norm, scale=scale, **options)  # type: ignore[misc]


def _rmsnorm_nvfp4(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    *norm, scale = args
    fused = public.car_allreduce_rmsnorm_quant.default
    return _normalize(fused, *norm, global_scale=scale, format="nvfp4", **options)[:3]


def _nvfp4_shapes(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    *norm, scale = args
    return _norm._block_shapes(*norm, global_scale=scale, format="nvfp4", **options)[:3]


def _for_deepgemm(
    quantize: Callable[..., tuple[Tensor, ...]], *args: Any, **options: Any
) -> tuple[Tensor, ...]:
    codes, scales, sums, _ = quantize(*args, format="fp8_ue8m0", scale_layout="packed", **options)
    return codes, scales.view(torch.int32)[:, : math.prod(codes.shape[:-1])].T, sums


def _experts_rmsnorm(
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    input: Tensor,
    *theirs: Any,
    has_shared: bool,
    routed_scale: float,
    group_name: str,
    **options: Any,
) -> tuple[Tensor, ...]:
    carrier, norm = carriers[group_name], (residual, norm_weight, eps)
    layer = torch.ops.vllm.moe_forward_shared if has_shared else torch.ops.vllm.moe_forward
    codec = carrier.codec_for_sum(len(input) * len(norm_weight), input.dtype)
    with experts.deferring_sum(codec == "none") as deferred:
        shared, routed = layer(input, *theirs) if has_shared else (None, layer(input, *theirs))
        if terms := deferred():
            fused = public.car_moe_allreduce_rmsnorm.default
            return carrier.call(fused, *terms, shared, *norm, routed_scale=routed_scale, **options)
    if shared is not None:
        routed = shared.add(routed, alpha=routed_scale)
    elif routed_scale != 1:
        routed = routed * routed_scale
    return _rmsnorm(routed, *norm, group_name=group_name, **options)


def _experts_shapes(
    residual: Tensor | None, norm_weight: Tensor, eps: float, input: Tensor, *theirs: Any, **_: Any
) -> tuple[Tensor, ...]:
    return _norm._shapes(input.new_empty(input.shape[0], norm_weight.shape[0]))


def _is_small(input: Tensor) -> bool:
    return 0 < input.shape[:-1].numel() <= SMALL_BATCH


def _local_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _is_small(input):
        return public.car_local_linear.default(input, weight, bias, constant_weight=True)
    return functional.linear(input, weight, bias).contiguous()


def _product_shape(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty([*input.shape[:-1], weight.shape[0]])


def _linear_rmsnorm(
    input: Tensor, weight: Tensor, *norm: Any, activation: str, group_name: str, **options: Any
) -> tuple[Tensor, ...]:
    carrier = carriers[group_name]
    codec = carrier.codec_for_sum(input.shape[:-1].numel() * len(weight), input.dtype)
    if codec is not None and _is_small(input):
        # Peers take this form for a plain norm, so they may have kept their GEMM apart.
        return carrier.call(
            private.linear_as_allreduce_rmsnorm.default,
            *(input, weight, *norm),
            activation=activation,
            codec=codec,
            constant_weight=True,
            **options,
        )
    if activation == "silu_mul":
        gates, values = input.float().chunk(2, -1)
        input = (functional.silu(gates) * values).to(input.dtype)
    return _rmsnorm(_local_linear(input, weight, None), *norm, group_name=group_name, **options)


def _define(schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops._mylib_vllm, name).default
    torch.library.register_fake(operator, shapes, lib=_library)
    return operator


rmsnorm = _define(
    f"allreduce_rmsnorm(Tensor input, {_NORM}, *, {_OPTIONS}) -> (Tensor, Tensor)",
    _rmsnorm,
    _norm._shapes,
)
rmsnorm_fp8 = _define(
    f"allreduce_rmsnorm_fp8(Tensor input, {_NORM}, Tensor? scale, *, int block_size, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor)",
    _rmsnorm_fp8,
    _fp8_shapes,
)
rmsnorm_nvfp4 = _define(
    f"allreduce_rmsnorm_nvfp4(Tensor input, {_NORM}, Tensor scale, *, str scale_layout, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _rmsnorm_nvfp4,
    _nvfp4_shapes,
)
rmsnorm_packed_fp8 = _define(
    f"allreduce_rmsnorm_packed_fp8(Tensor input, {_NORM}, *, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor)",
    functools.partial(
        _for_deepgemm, functools.partial(_normalize, public.car_allreduce_rmsnorm_quant.default)
    ),
    functools.partial(_for_deepgemm, _norm._block_shapes),
)
experts_rmsnorm = _define(
    f"experts_rmsnorm({_NORM}, {_OF_EXPERTS}, *, bool has_shared, float routed_scale, {_OPTIONS}) "
    "-> (Tensor, Tensor)",
    _experts_rmsnorm,
    _experts_shapes,
)
local_linear = _define(
    "local_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    _local_linear,
    _product_shape,
)
linear_rmsnorm = _define(
    f"linear_rmsnorm(Tensor input, Tensor weight, {_NORM}, *, str activation, {_OPTIONS}) "
    "-> (Tensor, Tensor)",
    _linear_rmsnorm,
    _linear.normed_shapes,
)
