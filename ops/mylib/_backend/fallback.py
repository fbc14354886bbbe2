"""The route through gloo and NCCL, for what the operators do not do.

Either library lacks something that the other has, and gloo gives wrong results for some strides.
So both get only contiguous tensors, bytes to move, and reductions that they have.
"""

import contextlib
import dataclasses
import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _torch_distributed
from mylib._backend.place import Place
from mylib._backend.reduction import BITWISE, Reduction
from mylib._backend.work import Call

_ON_BOOLS = {"sum": "max", "product": "min", "band": "min", "bor": "max"}
_COMBINE = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}


@dataclasses.dataclass
class Fallback:
    """Its calls wait on the host for gloo, and on the current stream for NCCL."""

    rank: int
    world_size: int
    backends: dict[str, Any]
    """By device type."""
    group: dist.ProcessGroup
    """One of torch's own class, over those backends."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For the options of each call."""

    @classmethod
    def open(cls, place: Place, timeout: timedelta | None, max_blocks: int | None) -> "Fallback":
        backends = _torch_distributed.gloo_and_nccl(place, timeout, max_blocks)
        group = dist.ProcessGroup(place.store, place.rank, place.size)
        _torch_distributed.give_backends(group, backends)
        return cls(place.rank, place.size, backends, group)

    def with_options(self, opts: Any) -> "Fallback":
        """Passes on the timeout and the config of one of torch's calls."""
        settings = {name: getattr(opts, name, None) for name in ("timeout", "config")}
        return dataclasses.replace(self, settings=settings)

    def run(self, name: str, *args: Any) -> None:
        if (work := getattr(self.group, name)(*args)) is not None:
            work.wait()

    def connect(self, device: torch.device) -> None:
        """Programs count on their first collective to set NCCL up, for later calls of only some
        ranks and for captured ones. If that fails, it fails again in the call that needs it."""
        with contextlib.suppress(RuntimeError):
            self.run("allreduce", [torch.zeros(1, device=device)])

    def meet(self) -> None:
        self.backends["cpu"].barrier(self._options(dist.BarrierOptions)).wait()

    def allreduce(self, tensor: Tensor, how: Reduction) -> Call:
        return functools.partial(self.reduce, tensor, how, None)

    def reduce(self, tensor: Tensor, how: Reduction, root: int | None) -> None:
        """In place on the root, or without one on all ranks."""
        is_receiver = root in (None, self.rank)
        total = self._reduced(tensor if is_receiver else tensor.clone(), how, root)
        if is_receiver and total is not tensor:
            tensor.copy_(total)

    def broadcast(self, tensor: Tensor, root: int) -> Call:
        def call() -> None:
            staged = _bytes(tensor)
            self.run("broadcast", [staged], self._options(dist.BroadcastOptions, rootRank=root))
            if self.rank != root and staged.data_ptr() != tensor.data_ptr():
                tensor.copy_(staged.view(tensor.dtype).view(tensor.shape))

        return call

    def allgather(self, flat: Tensor, sizes: list[int]) -> Tensor:
        longest, own = max(sizes), _bytes(flat)
        if len(flat) < longest:
            own = torch.nn.functional.pad(own, [0, (longest - len(flat)) * flat.itemsize])
        padded = flat.new_empty(self.world_size, longest)
        options = self._options(_torch_distributed.AllgatherOptions)
        self.run("_allgather_base", _bytes(padded), own, options)
        if min(sizes) == longest:
            return padded.view(-1)
        parts = [_bytes(row[:size]) for row, size in zip(padded, sizes, strict=True)]
        return torch.cat(parts).view(flat.dtype)

    def gather(self, flat: Tensor, root: int) -> Tensor:
        """Empty except on the root."""
        whole = flat.new_empty(self.world_size * (self.rank == root), len(flat))
        outputs = [[_bytes(row) for row in whole]] if self.rank == root else []
        options = self._options(dist.GatherOptions, rootRank=root)
        self.run("gather", outputs, [_bytes(flat)], options)
        return whole.view(-1)

    def scatter(self, flat: Tensor | None, like: Tensor, root: int) -> Tensor:
        """Only the root has a `flat`."""
        part = like.new_empty(like.numel())
        inputs = [] if flat is None else [list(_bytes(flat).tensor_split(self.world_size))]
        options = self._options(dist.ScatterOptions, rootRank=root)
        self.run("scatter", [_bytes(part)], inputs, options)
        return part

    def reduce_scatter(self, flat: Tensor, sizes: list[int], how: Reduction) -> Tensor:
        if flat.is_cpu or how.op in BITWISE or min(sizes) < max(sizes):
            return self._reduced(flat.clone(), how, None).split(sizes)[self.rank]
        part = flat.new_empty(sizes[self.rank])
        options = self._options(dist.ReduceScatterOptions, reduceOp=_reduce_op(how.op))
        self.run("_reduce_scatter_base", part, how.scaled(flat).contiguous(), options)
        return part

    def alltoall(self, flat: Tensor, splits: tuple[list[int], list[int]] | None) -> Tensor:
        result = flat.new_empty(len(flat) if splits is None else sum(splits[0]))
        rows = [[size * flat.itemsize for size in sizes] for sizes in splits or ([], [])]
        options = self._options(dist.AllToAllOptions)
        self.run("alltoall_base", _bytes(result), _bytes(flat), *rows, options)
        return result

    def _reduced(self, tensor: Tensor, how: Reduction, root: int | None) -> Tensor:
        """May overwrite `tensor`. Gloo has no average of integers and no FP8, and NCCL has no
        bitwise reductions."""
        op = _ON_BOOLS.get(how.op, how.op) if tensor.dtype == torch.bool else how.op
        if op in BITWISE and (tensor.is_cuda or tensor.dtype == torch.bool):
            parts = self.allgather(tensor.reshape(-1), [tensor.numel()] * self.world_size)
            return functools.reduce(_COMBINE[op], parts.view(self.world_size, *tensor.shape))
        widens = tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize == 1
        total = how.scaled(tensor.float() if widens else tensor).contiguous()
        divides = op == "avg" and tensor.is_cpu
        reduce_op = _reduce_op("sum" if divides else op)
        if root is None:
            self.run("allreduce", [total], self._options(dist.AllreduceOptions, reduceOp=reduce_op))
        else:
            options = self._options(dist.ReduceOptions, reduceOp=reduce_op, rootRank=root)
            self.run("reduce", [total], options)
        if divides:
            total.div_(
                self.world_size, rounding_mode=None if total.is_floating_point() else "trunc"
            )
        return total

    def _options(self, kind: type[Any], **settings: Any) -> Any:
        options = kind()
        for name, value in (self.settings | settings | {"asyncOp": False}).items():
            if value is not None:
                setattr(options, name, value)
        return options


def _reduce_op(name: str) -> Any:
    return getattr(dist.ReduceOp, name.upper())


def _bytes(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor, and a copy of any other."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
