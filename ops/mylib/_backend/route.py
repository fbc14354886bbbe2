"""What the two routes of a call have in common, and the route of the operators."""

import functools
import math
from typing import Protocol

import torch
from torch import Tensor

from mylib._backend.reduction import Reduction
from mylib._backend.work import Call
from mylib._native import public

_allreduce_ = public.car_allreduce_.default


class Route(Protocol):
    """A `flat` tensor has one dimension, and `sizes` count each rank's elements.

    The methods that work in place return the call to make. The others make it, and return a tensor.
    """

    rank: int
    world_size: int

    def allreduce(self, tensor: Tensor, how: Reduction) -> Call: ...

    def broadcast(self, tensor: Tensor, root: int) -> Call: ...

    def allgather(self, flat: Tensor, sizes: list[int]) -> Tensor: ...

    def reduce_scatter(self, flat: Tensor, sizes: list[int], how: Reduction) -> Tensor: ...

    def alltoall(self, flat: Tensor, splits: tuple[list[int], list[int]] | None) -> Tensor:
        """`splits` are the sizes received and sent, or None if all ranks' parts are even."""


class Operators:
    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._name = name

    def allreduce(self, tensor: Tensor, how: Reduction) -> Call:
        if tensor.is_sparse:
            return functools.partial(self._sparse_allreduce, tensor, how)
        if how.op == "sum" and how.codec == "none" and how.factor is None:
            # Each argument that is spelled out costs about a microsecond.
            return functools.partial(_allreduce_, tensor, group_name=self._name)

        def call() -> None:
            if how.factor is not None:
                tensor.mul_(how.factor)
            _allreduce_(tensor, op=how.op, codec=how.codec, group_name=self._name)

        return call

    def broadcast(self, tensor: Tensor, root: int) -> Call:
        return functools.partial(public.car_broadcast_.default, tensor, root, group_name=self._name)

    def allgather(self, flat: Tensor, sizes: list[int]) -> Tensor:
        return public.car_allgather.default(
            flat, self.world_size, splits=_if_uneven(sizes), group_name=self._name
        )

    def reduce_scatter(self, flat: Tensor, sizes: list[int], how: Reduction) -> Tensor:
        return public.car_reducescatter.default(
            how.scaled(flat),
            self.world_size,
            splits=_if_uneven(sizes),
            op=how.op,
            codec=how.codec,
            group_name=self._name,
        )

    def alltoall(self, flat: Tensor, splits: tuple[list[int], list[int]] | None) -> Tensor:
        return public.car_alltoall.default(flat, *(splits or ()), group_name=self._name)

    def _sparse_allreduce(self, tensor: Tensor, how: Reduction) -> None:
        own = tensor.coalesce()
        sizes = tensor.shape[: tensor.sparse_dim()]
        rows = torch.zeros(own.values().shape[0], dtype=torch.int64, device=tensor.device)
        for size, indices in zip(sizes, own.indices(), strict=True):
            rows = rows * size + indices
        rows, values = public.car_sparse_allreduce(
            rows,
            how.scaled(own.values()),
            math.prod(sizes),
            op=how.op,
            codec=how.codec,
            group_name=self._name,
        )
        places = torch.stack(torch.unravel_index(rows, sizes))
        tensor.copy_(
            torch.sparse_coo_tensor(
                places, values, tensor.shape, check_invariants=False, is_coalesced=True
            )
        )


def _if_uneven(sizes: list[int]) -> list[int] | None:
    return None if min(sizes) == max(sizes) else sizes
