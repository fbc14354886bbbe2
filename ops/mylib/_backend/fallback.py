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
from mylib._backend.work import Work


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

    def meet(self, timeout: timedelta) -> None:
        options = dist.BarrierOptions()
        options.timeout = timeout
        self._backends["cpu"].barrier(options).wait()

    def connect(self, device: torch.device) -> None:
        """Programs count on their first collective to set NCCL up, for later calls of only some
        ranks and for captured ones. If that fails, it fails again in the call that needs it."""
        with contextlib.suppress(RuntimeError):
            self.run("allreduce", [torch.zeros(1, device=device)])


class Messages(Work):
    """Sends and receives that are to start together. NCCL may hang if they start one by one.

    `batch` is the `message_batch` that they come from, or None in a coalescing block.
    """

    def __init__(self, fallback: Fallback, batch: tuple[object, int] | None = None) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.batch = batch
        self.started: Work | None = None
        self._group = fallback.group
        self._starts: list[Callable[[], dist.Work | None]] = []

    def add(self, name: str, tensors: Sequence[Tensor], peer: int, tag: int) -> None:
        self.tensors += tensors
        self._starts.append(functools.partial(getattr(self._group, name), tensors, peer, tag))

    def is_full(self) -> bool:
        return self.batch is not None and len(self._starts) == self.batch[1]

    def is_completed(self) -> bool:
        return self.started is not None and self.started.is_completed()

    def exception(self) -> BaseException | None:
        return None if self.started is None else self.started.exception()

    def _wait(self, timeout: timedelta | None) -> None:
        if self.started is None:
            raise RuntimeError("the message has not started, as its coalescing block has not ended")
        self.started.wait(timeout)

    def exchange(self, device: torch.device) -> None:
        if not self._starts:
            return
        for work in _torch_distributed.start_together(self._group, device, self._starts):
            if work is not None:
                work.wait()
