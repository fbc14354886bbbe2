"""Gloo and NCCL, for what the operators do not do."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _torch_distributed


class Fallback:
    def __init__(self, place: Any, timeout: timedelta | None) -> None:
        self._backends = _torch_distributed.gloo_and_nccl(place, timeout)
        self.group = _torch_distributed.plain_group(place)
        self.serve(self.group)

    def serve(self, group: dist.ProcessGroup) -> None:
        """The methods that `group` does not override go to the backends."""
        _torch_distributed.give_backends(group, self._backends)

    def run(self, name: str, *args: Any) -> None:
        """Waits on the host for gloo, and on the current stream for NCCL."""
        if (work := getattr(self.group, name)(*args)) is not None:
            work.wait()

    def meet(self) -> None:
        self._backends["cpu"].barrier(dist.BarrierOptions()).wait()

    def connect(self, device: torch.device) -> None:
        """Programs count on their first collective to set NCCL up, for later calls of only some
        ranks and for captured ones. If that fails, it fails again in the call that needs it."""
        with contextlib.suppress(RuntimeError):
            self.run("allreduce", [torch.zeros(1, device=device)])


class Messages:
    """Sends and receives that are to start together. NCCL may hang if they start one by one."""

    def __init__(self, fallback: Fallback, count: int | None = None) -> None:
        self.tensors: list[Tensor] = []
        self._group = fallback.group
        self._count = count
        self._starts: list[Callable[[], dist.Work | None]] = []

    def add(self, name: str, tensors: Sequence[Tensor], peer: int, tag: int) -> None:
        self.tensors += tensors
        self._starts.append(functools.partial(getattr(self._group, name), tensors, peer, tag))

    def is_full(self) -> bool:
        return len(self._starts) == self._count

    def exchange(self, device: torch.device) -> None:
        if not self._starts:
            return
        for work in _torch_distributed.start_together(self._group, device, self._starts):
            if work is not None:
                work.wait()
