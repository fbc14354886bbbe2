"""Shapes and gradients of the linear operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib import _autograd, _compile, _torch_shortcut
from mylib._native import public


def _shapes(
    input: Tensor, weight: Tensor, *rest: Any, out_dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    usual = torch.bfloat16 if input.dtype == torch.float8_e4m3fn else input.dtype
    return input.new_empty([*input.shape[:-1], *weight.shape[:1]], dtype=out_dtype or usual)


class Differentiated(torch.autograd.Function):
    """`total_of` makes the gradient of the sum from that of this rank's output."""

    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[[], Tensor],
        total_of: Callable[[Tensor], Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *scales: Tensor | None,
    ) -> Tensor:
        output = run()
        ctx.total_of, ctx.scales = total_of, len(scales)
        ctx.bias_shape = None if bias is None else bias.shape
        ctx.save_for_backward(input, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        if input.dtype == torch.float8_e4m3fn:
            raise RuntimeError("car_linear has no gradient in FP8; call it under torch.no_grad()")
        for_input, for_weight, for_bias = ctx.needs_input_grad[2:5]
        total = ctx.total_of(grad).to(input.dtype) if for_input or for_weight else grad
        return (
            *(None, None),
            total @ weight if for_input else None,
            _as_rows(total).T @ _as_rows(input) if for_weight else None,
            # A rank's bias reaches only its own output.
            grad.sum_to_size(ctx.bias_shape) if for_bias else None,
            *[None] * ctx.scales,
        )


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *scales: Any, **options: Any
) -> tuple[Any, ...]:
    name = options.get("group_name", "")
    return (
        functools.partial(public.car_allreduce.default, group_name=name),
        input,
        weight,
        bias,
        *scales,
    )


_compile.register_collective("linear", _shapes)
_autograd.register(public.car_linear.default, Differentiated, _arguments)
_torch_shortcut.install(public.car_linear)
