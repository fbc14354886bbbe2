"""torch.distributed's collectives in terms of a route.

Each function checks the arguments at once, and returns the call, which a lane makes later.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mylib._backend.fallback import Fallback
from mylib._backend.reduction import Reduction
from mylib._backend.route import Route
from mylib._backend.work import Call

Parts = Tensor | Sequence[Tensor]
"""Every rank's part, in one tensor or in one each."""


class RefusalError(ValueError, RuntimeError):
    """A bad argument. The operators raise ValueError for one, and gloo and NCCL raise either."""


def allreduce(route: Route, tensor: Tensor, how: Reduction) -> Call:
    _check_reduction(how)
    return route.allreduce(_real(tensor), how)


def reduce(route: Fallback, tensor: Tensor, how: Reduction, root: int) -> Call:
    _check_reduction(how)
    _check_root(route, root)
    return functools.partial(route.reduce, _real(tensor), how, root)


def broadcast(route: Route, tensor: Tensor, root: int) -> Call:
    _check_root(route, root)
    return route.broadcast(tensor, root)


def allgather(route: Route, output: Parts, input: Tensor) -> Call:
    sizes = _sizes(route, "output", output, input)
    _check_count("input", input, sizes[route.rank])
    return lambda: _fill(output, route.allgather(_flat(input), sizes))


def gather(route: Fallback, output: Parts, input: Tensor, root: int) -> Call:
    _check_rooted(route, "output", output, input, root)

    def call() -> None:
        whole = route.gather(_flat(input), root)
        if route.rank == root:
            _fill(output, whole)

    return call


def scatter(route: Fallback, output: Tensor, input: Parts, root: int) -> Call:
    _check_rooted(route, "input", input, output, root)
    return lambda: _fill(
        output, route.scatter(_flat(input) if route.rank == root else None, output, root)
    )


def reduce_scatter(route: Route, output: Tensor, input: Parts, how: Reduction) -> Call:
    _check_reduction(how)
    sizes = _sizes(route, "input", input, output)
    _check_count("output", output, sizes[route.rank])
    if output.is_complex():
        sizes = [2 * size for size in sizes]
    return lambda: _fill(
        _real(output), route.reduce_scatter(_flat(_real(_flat(input))), sizes, how)
    )


def alltoall(route: Route, output: Sequence[Tensor], input: Sequence[Tensor]) -> Call:
    _check_length(route, "input", input)
    splits = _sizes(route, "output", output, input[0]), _sizes(route, "input", input, input[0])
    _check_own_part(route, *splits)
    return lambda: _fill(output, route.alltoall(_flat(input), splits))


def alltoall_of_rows(
    route: Route,
    output: Tensor,
    input: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
) -> Call:
    _check_like("output", output, input)
    received = _sizes_of_rows(route, "output", output, output_rows)
    sent = _sizes_of_rows(route, "input", input, input_rows)
    _check_own_part(route, received, sent)
    # Only without splits can a rank tell that the others' parts are even too.
    splits = (received, sent) if output_rows or input_rows else None
    return lambda: _fill(output, route.alltoall(_flat(input), splits))


def meet(route: Route, device: torch.device) -> None:
    route.allreduce(torch.zeros(1, dtype=torch.int32, device=device), Reduction("sum"))()


def _sizes(route: Route, name: str, whole: Parts, like: Tensor) -> list[int]:
    """How many elements of `whole` are each rank's."""
    count = route.world_size
    if not isinstance(whole, Tensor):
        _check_length(route, name, whole)
        for tensor in whole:
            _check_like(name, tensor, like)
        return [tensor.numel() for tensor in whole]
    _check_like(name, whole, like)
    if whole.numel() % count:
        raise RefusalError(f"{name} has {whole.numel()} elements, which {count} ranks can't share")
    return [whole.numel() // count] * count


def _sizes_of_rows(route: Route, name: str, whole: Tensor, rows: Sequence[int]) -> list[int]:
    count = route.world_size
    if not rows:
        if whole.dim() == 0 or (len(whole) % count and whole.numel()):
            raise RefusalError(
                f"{name} has shape {list(whole.shape)}, whose first size {count} ranks can't share"
            )
        return [whole.numel() // count] * count
    if len(rows) != count or min(rows) < 0 or whole.shape[:1] != (sum(rows),):
        raise RefusalError(
            f"{name}_split_sizes must be {count} sizes that add up to the first of "
            f"{list(whole.shape)}, not {list(rows)}"
        )
    width = math.prod(whole.shape[1:])
    return [size * width for size in rows]


def _check_rooted(route: Route, name: str, whole: Parts, part: Tensor, root: int) -> None:
    """Only the root has a `whole`, and each of its parts is like `part`."""
    _check_root(route, root)
    if isinstance(whole, Tensor):
        if route.rank == root:
            _check_like(name, whole, part)
            _check_count(name, whole, route.world_size * part.numel())
    elif route.rank == root:
        _sizes(route, name, whole, part)
        if any(tensor.shape != part.shape for tensor in whole):
            raise RefusalError(f"each tensor of {name} must have shape {list(part.shape)}")
    elif whole:
        raise RefusalError(f"{name} must be empty on a rank that is not the root")


def _check_reduction(how: Reduction) -> None:
    if how.refusal:
        raise RefusalError(how.refusal)


def _check_root(route: Route, root: int) -> None:
    if not 0 <= root < route.world_size:
        raise RefusalError(f"root must be one of the group's {route.world_size} ranks, not {root}")


def _check_like(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise RefusalError(
            f"{name} must be {like.dtype} on {like.device}, as the other tensors are, "
            f"not {tensor.dtype} on {tensor.device}"
        )


def _check_length(route: Route, name: str, parts: Sequence[Tensor]) -> None:
    if len(parts) != route.world_size:
        raise RefusalError(
            f"{name} must have {route.world_size} tensors, one a rank, not {len(parts)}"
        )


def _check_count(name: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise RefusalError(f"{name} must have {count} elements, not {tensor.numel()}")


def _check_own_part(route: Route, received: list[int], sent: list[int]) -> None:
    if received[route.rank] != sent[route.rank]:
        raise RefusalError(
            f"output must have room for the {sent[route.rank]} elements that this rank sends to "
            f"itself, not for {received[route.rank]}"
        )


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _flat(whole: Parts) -> Tensor:
    if isinstance(whole, Tensor):
        return whole if whole.dim() == 1 else whole.reshape(-1)
    # With `out`, autocast leaves it alone.
    return torch.cat([tensor.reshape(-1) for tensor in whole], out=whole[0].new_empty(0))


def _fill(whole: Parts, flat: Tensor) -> None:
    if isinstance(whole, Tensor):
        whole.copy_(flat if whole.dim() == 1 else flat.view(whole.shape))
        return
    for tensor, part in zip(whole, flat.split([tensor.numel() for tensor in whole]), strict=True):
        _fill(tensor, part)
