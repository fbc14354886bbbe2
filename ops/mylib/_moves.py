"""Shapes and gradients of the operators that move tensors, or parts of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import _autograd, _communicator, _compile
from mylib._native import public

Splits = Sequence[int] | None


def some_size(size: Any) -> Any:
    """A negative one is refused at run time."""
    return max(size, 0) if isinstance(size, int) else size


def _resized(input: Tensor, dim: int, new_size: Callable[[int], Any]) -> Tensor:
    shape = list(input.shape)
    if -len(shape) <= dim < len(shape):
        shape[dim] = some_size(new_size(shape[dim]))
    return input.new_empty(shape)


def _scattered(
    input: Tensor,
    world_size: int,
    *,
    dim: int = 0,
    splits: Splits = None,
    output_size: int | None = None,
    **options: Any,
) -> Tensor:
    def own(whole: int) -> Any:
        if output_size is not None:
            return output_size
        # The rank has no say, since a compiled graph may be cached and then run by another.
        return torch.library.get_ctx().new_dynamic_size() if splits else whole // max(world_size, 1)

    return _resized(input, dim, own)


def _gathered(
    input: Tensor, world_size: int, *, dim: int = 0, splits: Splits = None, **options: Any
) -> Tensor:
    return _resized(input, dim, lambda own: sum(splits) if splits else own * world_size)


def _exchanged(input: Tensor, output_splits: Splits = None, *rest: Any, **options: Any) -> Tensor:
    return _resized(input, 0, lambda own: sum(output_splits) if output_splits else own)


def _received(input: Tensor, dst: int, src: int, shape: Sequence[int], **options: Any) -> Tensor:
    return input.new_empty([some_size(size) for size in shape])


class Adjoint(torch.autograd.Function):
    """For a linear operator on one tensor: `back` makes its gradient from the output's."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], Tensor], back: Callable[[Tensor], Tensor], input: Tensor
    ) -> Tensor:
        ctx.back = back
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.back(grad)


def _summed(reduce: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    """Complex numbers can be moved, and so their gradients must be reduced."""
    if grad.is_complex():
        return torch.view_as_complex(reduce(torch.view_as_real(grad.resolve_conj())))
    return reduce(grad)


def _kept(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in (*names, "group_name") if name in options}


def _back_from_scatter(input: Tensor, world_size: int, **options: Any) -> tuple[Any, ...]:
    def back(grad: Tensor) -> Tensor:
        if (op := options.get("op")) in ("max", "min"):
            raise RuntimeError(f"car_reducescatter has no gradient for op='{op}'; detach its input")
        part = grad / world_size if op == "avg" else grad
        return public.car_allgather.default(part, world_size, **_kept(options, "dim", "splits"))

    return back, input


def _back_from_gather(input: Tensor, world_size: int, **options: Any) -> tuple[Any, ...]:
    shape = input.shape

    def reduce(grad: Tensor) -> Tensor:
        dim = options.get("dim", 0) % len(shape)
        return public.car_reducescatter.default(
            grad, world_size, dim=dim, output_size=shape[dim], **_kept(options, "splits")
        )

    return lambda grad: _summed(reduce, grad), input


def _back_from_exchange(
    input: Tensor, output_splits: Splits = None, input_splits: Splits = None, **options: Any
) -> tuple[Any, ...]:
    def back(grad: Tensor) -> Tensor:
        return public.car_alltoall.default(grad, sent, output_splits, **_kept(options))

    sent = input_splits
    if output_splits and not sent:
        sent = [input.shape[0] // len(output_splits)] * len(output_splits)
    return back, input


def _back_from_passing(
    input: Tensor, dst: int, src: int, shape: Sequence[int], **options: Any
) -> tuple[Any, ...]:
    own_shape = input.shape
    return lambda grad: public.car_sendrecv.default(grad, src, dst, own_shape, **options), input


# An operator, since a compiled graph may be cached and then run by another rank.
@torch.library.custom_op("_mylib::only_on", mutates_args=())
def _only_on(input: Tensor, rank: int, group_name: str) -> Tensor:
    result = input.new_zeros(input.shape)
    return (
        result.copy_(input) if _communicator.find(group_name, input.device).rank == rank else result
    )


_only_on.register_fake(_compile.like_input)


def _overwritten(op: Any, tensor: Tensor, rank: int, group_name: str) -> Tensor:
    op(result := tensor.clone(), rank, group_name=group_name)
    return result


def _broadcast(tensor: Tensor, root: int, group_name: str = "") -> Tensor:
    def back(grad: Tensor) -> Tensor:
        total = _summed(
            lambda part: public.car_allreduce.default(part, group_name=group_name), grad
        )
        return _only_on(total, root, group_name)

    return Adjoint.apply(
        lambda: _overwritten(public.car_broadcast_.default, tensor, root, group_name), back, tensor
    )


def _receive(output: Tensor, peer: int, group_name: str = "") -> Tensor:
    return _autograd.WithoutGradient.apply(
        lambda: _overwritten(public.car_recv_.default, output, peer, group_name),
        "car_recv_ has no gradient; receive into a tensor that needs none, or use car_sendrecv",
        output,
    )


def _register(name: str, shapes: Callable[..., Tensor], back: Callable[..., Any]) -> None:
    _compile.register_collective(name, shapes)
    _autograd.register(getattr(public, f"car_{name}").default, Adjoint, back)


_register("reducescatter", _scattered, _back_from_scatter)
_register("allgather", _gathered, _back_from_gather)
_register("alltoall", _exchanged, _back_from_exchange)
_register("sendrecv", _received, _back_from_passing)
_compile.register_without_result("broadcast_", _compile.like_input)
_compile.register_without_result("recv_", _compile.like_input)
_compile.register_without_result("send", lambda input, *rest, **options: input.new_empty(0))
_autograd.register_in_place(public.car_broadcast_.default, _broadcast)
_autograd.register_in_place(public.car_recv_.default, _receive)
_autograd.register_without_output(public.car_send.default)
