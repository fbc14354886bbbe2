"""torch.distributed's collectives in terms of the operators.

Each function checks what the operator will not see, and returns the call, which a lane makes later.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from mylib._backend.channel import Channel
from mylib._backend.work import Call
from mylib._native import public

_FLOATING = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REDUCED = (*_FLOATING, torch.int32, torch.int64)
_OPS = {
    ReduceOp.SUM: ("sum", _REDUCED),
    ReduceOp.AVG: ("avg", _FLOATING),
    ReduceOp.MAX: ("max", _REDUCED),
    ReduceOp.MIN: ("min", _REDUCED),
    ReduceOp.PREMUL_SUM: ("sum", _FLOATING),
}
_allreduce_ = public.car_allreduce_.default


@dataclasses.dataclass(frozen=True)
class Reduction:
    op: str
    codec: str = "none"
    factor: float | Tensor | None = None
    """Multiplies each rank's input."""


def reductions(codec: str) -> Callable[[Any, Tensor], Reduction | None]:
    """Makes the function from a `ReduceOp` and a tensor to ours, if we have one."""
    known = {
        (kind.value, dtype): Reduction(
            op, codec if op in ("sum", "avg") and dtype in _FLOATING else "none"
        )
        for kind, (op, dtypes) in _OPS.items()
        for dtype in dtypes
    }
    scaled = ReduceOp.PREMUL_SUM.value

    def find(op: Any, tensor: Tensor) -> Reduction | None:
        kind = int(getattr(op, "op", op))
        found = known.get((kind, tensor.dtype))
        if found is None or (tensor.is_sparse and found.op in ("max", "min")):
            return None
        if kind == scaled:
            return dataclasses.replace(found, factor=op.__getstate__()[1])
        return found

    return find


def allreduce(channel: Channel, tensor: Tensor, how: Reduction) -> Call:
    if tensor.is_sparse:
        return functools.partial(_sparse_allreduce, channel, tensor, how)
    if how.op == "sum" and how.codec == "none" and how.factor is None:
        # Each argument that is spelled out costs about a microsecond.
        return functools.partial(_allreduce_, tensor, group_name=channel.name)

    def call() -> None:
        if how.factor is not None:
            tensor.mul_(how.factor)
        _allreduce_(tensor, op=how.op, codec=how.codec, group_name=channel.name)

    return call


def _sparse_allreduce(channel: Channel, tensor: Tensor, how: Reduction) -> None:
    own = tensor.coalesce()
    sizes = tensor.shape[: tensor.sparse_dim()]
    rows = torch.zeros(own.values().shape[0], dtype=torch.int64, device=tensor.device)
    for size, indices in zip(sizes, own.indices(), strict=True):
        rows = rows * size + indices
    rows, values = public.car_sparse_allreduce(
        rows,
        _scaled(own.values(), how),
        math.prod(sizes),
        op=how.op,
        codec=how.codec,
        group_name=channel.name,
    )
    places = torch.stack(torch.unravel_index(rows, sizes))
    tensor.copy_(
        torch.sparse_coo_tensor(
            places, values, tensor.shape, check_invariants=False, is_coalesced=True
        )
    )


def broadcast(channel: Channel, tensor: Tensor, root: int) -> Call:
    return functools.partial(public.car_broadcast_.default, tensor, root, group_name=channel.name)


def allgather(channel: Channel, output: Tensor | Sequence[Tensor], input: Tensor) -> Call:
    sizes = _parts(channel, "output", output, input)
    _check_count("input", input, sizes[channel.rank])

    def call() -> None:
        whole = public.car_allgather.default(
            _flat(input), channel.world_size, splits=_if_uneven(sizes), group_name=channel.name
        )
        _fill(output, whole)

    return call


def reduce_scatter(
    channel: Channel, output: Tensor, input: Tensor | Sequence[Tensor], how: Reduction
) -> Call:
    sizes = _parts(channel, "input", input, output)
    _check_count("output", output, sizes[channel.rank])

    def call() -> None:
        part = public.car_reducescatter.default(
            _scaled(_flat(input), how),
            channel.world_size,
            splits=_if_uneven(sizes),
            op=how.op,
            codec=how.codec,
            group_name=channel.name,
        )
        _fill(output, part)

    return call


def alltoall(
    channel: Channel,
    output: Tensor | Sequence[Tensor],
    input: Tensor | Sequence[Tensor],
    output_rows: Sequence[int] = (),
    input_rows: Sequence[int] = (),
) -> Call:
    model = input if isinstance(input, Tensor) else input[0]
    got = _parts(channel, "output", output, model, output_rows)
    given = _parts(channel, "input", input, model, input_rows)
    # Only without splits can a rank tell that the others' parts are even too.
    even = isinstance(input, Tensor) and not output_rows and not input_rows
    if even and isinstance(output, Tensor):
        _check_count("output", output, model.numel())
    splits = () if even else (got, given)

    def call() -> None:
        _fill(output, public.car_alltoall.default(_flat(input), *splits, group_name=channel.name))

    return call


def meet(channel: Channel) -> None:
    _allreduce_(torch.zeros(1, dtype=torch.int32, device="cpu"), group_name=channel.name)


def _parts(
    channel: Channel,
    name: str,
    whole: Tensor | Sequence[Tensor],
    like: Tensor,
    rows: Sequence[int] = (),
) -> list[int]:
    """How many elements of `whole` are each rank's."""
    count = channel.world_size
    for tensor in [whole] if isinstance(whole, Tensor) else whole:
        if tensor.dtype != like.dtype or tensor.device != like.device:
            raise ValueError(
                f"{name} must be {like.dtype} on {like.device}, as the other tensors are, "
                f"not {tensor.dtype} on {tensor.device}"
            )
    if not isinstance(whole, Tensor):
        if len(whole) != count:
            raise ValueError(f"{name} must have {count} tensors, one a rank, not {len(whole)}")
        return [tensor.numel() for tensor in whole]
    if not rows:
        if whole.numel() % count:
            raise ValueError(
                f"{name} has {whole.numel()} elements, which {count} ranks can't share"
            )
        return [whole.numel() // count] * count
    if len(rows) != count or min(rows) < 0 or whole.shape[:1] != (sum(rows),):
        raise ValueError(
            f"{name}_split_sizes must be {count} sizes that add up to the first of "
            f"{list(whole.shape)}, not {list(rows)}"
        )
    width = math.prod(whole.shape[1:])
    return [size * width for size in rows]


def _check_count(name: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{name} must have {count} elements, not {tensor.numel()}")


def _if_uneven(sizes: list[int]) -> list[int] | None:
    return None if min(sizes) == max(sizes) else sizes


def _scaled(tensor: Tensor, how: Reduction) -> Tensor:
    return tensor if how.factor is None else (tensor * how.factor).to(tensor.dtype)


def _flat(whole: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(whole, Tensor):
        return whole if whole.dim() == 1 else whole.reshape(-1)
    # With `out`, autocast leaves it alone.
    return torch.cat([tensor.reshape(-1) for tensor in whole], out=whole[0].new_empty(0))


def _fill(whole: Tensor | Sequence[Tensor], flat: Tensor) -> None:
    if isinstance(whole, Tensor):
        whole.copy_(flat if whole.dim() == 1 else flat.view(whole.shape))
        return
    for tensor, part in zip(whole, flat.split([tensor.numel() for tensor in whole]), strict=True):
        _fill(tensor, part)
