"""Shapes and gradients of the norm operators."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib import _autograd, _compile, _torch_shortcut
from mylib._native import public

_BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_ue8m0": 128}


def _shapes(input: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), input.new_empty(input.shape)


def _fp8_shapes(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    block_size: int = 0,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    blocks = [width // block_size if block_size > 0 else 1 for width in input.shape[-1:]]
    if scale is not None:
        scales = input.new_empty(scale.shape, dtype=torch.float32)
    elif block_size > 0:
        scales = input.new_empty([*blocks, *input.shape[:-1]], dtype=torch.float32).movedim(0, -1)
    else:
        scales = input.new_empty([*input.shape[:-1], *blocks], dtype=torch.float32)
    return (
        input.new_empty(input.shape, dtype=torch.float8_e4m3fn),
        scales,
        input.new_empty(input.shape),
    )


def _block_shapes(
    input: Tensor,
    *rest: Any,
    format: str,
    scale_layout: str = "linear",
    keep_normed: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Any shapes do for arguments that the call will refuse."""
    *rows, width = input.shape or [0]
    fp8, is_fp4 = torch.float8_e4m3fn, format.endswith("fp4")
    scales = [*rows, width // _BLOCK_SIZES.get(format, 1)]
    if scale_layout == "swizzled":
        scales = [(math.prod(rows) + 127) // 128 * 128, (scales[-1] + 3) // 4 * 4]
    elif scale_layout == "packed":
        scales = [(scales[-1] + 3) // 4, (math.prod(rows) + 3) // 4 * 16]
    return (
        input.new_empty([*rows, width // (1 + is_fp4)], dtype=torch.uint8 if is_fp4 else fp8),
        input.new_empty(scales, dtype=fp8 if format == "nvfp4" else torch.uint8),
        input.new_empty(input.shape),
        input.new_empty(input.shape if keep_normed else [0]),
    )


@dataclasses.dataclass(frozen=True)
class LocalNorm:
    """What follows a sum on each rank: the bias, the residual and the norm."""

    eps: float
    weight_offset: float
    bias_shape: torch.Size | None

    @staticmethod
    def of(eps: float, weight_offset: float, bias: Tensor | None) -> "LocalNorm":
        return LocalNorm(eps, weight_offset, None if bias is None else bias.shape)

    def gradients(
        self,
        normed_grad: Tensor | None,
        sums_grad: Tensor | None,
        sums: Tensor,
        weight: Tensor,
        for_residual: bool,
        for_weight: bool,
        for_bias: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Returns this rank's for the sum, the residual, the weight and the bias."""
        wide = torch.promote_types(sums.dtype, torch.float32)
        grad = torch.zeros_like(sums, dtype=wide) if sums_grad is None else sums_grad.to(wide)
        weight_grad = bias_grad = None
        if normed_grad is not None:
            rows = sums.to(wide)
            mean = rows.square().mean(-1, keepdim=True) + self.eps
            inverse = mean.where(mean != 0, torch.inf).rsqrt()
            unit = rows * inverse
            pulled = normed_grad * (weight.to(wide) + self.weight_offset)
            grad = grad + inverse * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
            if for_weight:
                weight_grad = (normed_grad * unit).sum_to_size(weight.shape).to(weight.dtype)
        if for_bias and self.bias_shape is not None:
            bias_grad = grad.sum_to_size(self.bias_shape).to(sums.dtype)
        own = grad.to(sums.dtype)
        return own, own if for_residual else None, weight_grad, bias_grad


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[[], tuple[Tensor, Tensor]],
        norm: LocalNorm,
        group_name: str,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        normed, sums = run()
        ctx.norm, ctx.group_name = norm, group_name
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(sums, weight)
        return normed, sums

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        for_input, *for_others = ctx.needs_input_grad[3:]
        # A rank's other arguments reach only its own outputs.
        own, *others = ctx.norm.gradients(*grads, *ctx.saved_tensors, *for_others)
        total = public.car_allreduce.default(own, group_name=ctx.group_name) if for_input else None
        return None, None, None, total, *others


def _norm_arguments(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    bias: Tensor | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    norm = LocalNorm.of(eps, options.get("weight_offset", 0.0), bias)
    return norm, options.get("group_name", ""), input, residual, weight, bias


_compile.register_collective("allreduce_rmsnorm", _shapes)
_compile.register_collective("allreduce_rmsnorm_fp8", _fp8_shapes)
_compile.register_collective("allreduce_rmsnorm_quant", _block_shapes)
_autograd.register(public.car_allreduce_rmsnorm.default, _Norm, _norm_arguments)
_autograd.register_without_gradient(public.car_allreduce_rmsnorm_fp8)
_autograd.register_without_gradient(public.car_allreduce_rmsnorm_quant)
_torch_shortcut.install(public.car_allreduce_rmsnorm)
_torch_shortcut.install(public.car_allreduce_rmsnorm_fp8)
_torch_shortcut.install(public.car_allreduce_rmsnorm_quant)
