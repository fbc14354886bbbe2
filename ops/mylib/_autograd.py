"""Gradients and version counters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib import _torch_private, _torch_shortcut
from mylib._native import public

_library = torch.library.Library("mylib", "FRAGMENT")


class WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], message: str, *arguments: Any) -> Any:
        ctx.message = message
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(ctx.message)


def _needs_graph(op: Any, *tensors: Tensor | None) -> bool:
    if _torch_private.has_tangent(*tensors):
        raise NotImplementedError(f"{op} has no forward-mode gradient; use backward mode")
    return torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )


def register(op: Any, function: Any, describe: Callable[..., tuple[Any, ...]]) -> None:
    """Has `op` record `function.apply(run, *describe(its arguments))`. `run` makes the call."""

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        def run() -> Any:
            return _torch_private.below_autograd(op, keys, args, options)

        if _needs_graph(op, *_torch_private.tensors_in(args)):
            return function.apply(run, *describe(*args, **options))
        return run()

    _library.impl(op, kernel, "Autograd", with_keyset=True)


def register_without_gradient(packet: Any) -> None:
    message = f"{packet.__name__} has no gradient; call it under torch.no_grad()"

    def describe(*args: Any, **options: Any) -> tuple[Any, ...]:
        return message, *_torch_private.tensors_in(args)

    register(packet.default, WithoutGradient, describe)


def register_in_place(op: Any, out_of_place: Callable[..., Tensor]) -> None:
    """`op` changes its first argument. Where a gradient is recorded, `out_of_place` serves."""

    def bump_version(keys: Any, first: Tensor, *rest: Any, **options: Any) -> None:
        _torch_private.below_autograd(op, keys, (first, *rest), options)
        torch.autograd.graph.increment_version(first)

    def kernel(keys: Any, first: Tensor, *rest: Any, **options: Any) -> None:
        if _needs_graph(op, first, *(arg for arg in rest if isinstance(arg, Tensor))):
            first.copy_(out_of_place(first, *rest, **options))
        else:
            bump_version(keys, first, *rest, **options)

    _library.impl(op, kernel, "Autograd", with_keyset=True)
    # Reached on its own in inference mode, by tensors that were made outside it.
    _library.impl(op, bump_version, "ADInplaceOrView", with_keyset=True)


def register_without_output(op: Any) -> None:
    """No gradient can reach it."""

    def kernel(keys: Any, *args: Any, **options: Any) -> None:
        _torch_private.below_autograd(op, keys, args, options)

    _library.impl(op, kernel, "Autograd", with_keyset=True)


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, keys: Any, options: dict[str, str], input: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.options = options
        ctx.bias_shape = None if bias is None else bias.shape
        return _torch_private.below_autograd(
            public.car_allreduce.default, keys, (input, bias), options
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor | None, Tensor | None]:
        if (op := ctx.options.get("op")) in ("max", "min"):
            raise RuntimeError(f"car_allreduce has no gradient for op='{op}'; detach its input")
        _, _, input_needs_it, bias_needs_it = ctx.needs_input_grad
        options = {**ctx.options, "codec": "none"}
        return (
            None,
            None,
            public.car_allreduce.default(grad, **options) if input_needs_it else None,
            # A rank's bias reaches only its own output.
            grad.sum_to_size(ctx.bias_shape) if bias_needs_it else None,
        )


def _allreduce(keys: Any, input: Tensor, bias: Tensor | None = None, **options: str) -> Tensor:
    if _needs_graph("car_allreduce", input, bias):
        return _Allreduce.apply(keys, options, input, bias)
    return _torch_private.below_autograd(public.car_allreduce.default, keys, (input, bias), options)


_library.impl("car_allreduce", _allreduce, "Autograd", with_keyset=True)
register_in_place(public.car_allreduce_.default, public.car_allreduce.default)
_torch_shortcut.install(public.car_allreduce)
_torch_shortcut.install(public.car_allreduce_, in_place=True)
