"""The works of sends and receives."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from mylib import _torch_distributed
from mylib._backend.channel import Channel
from mylib._backend.work import NO_LIMIT, Work


class FromAnyRank(Work):
    """Wraps gloo's work, whose sender torch 2.14 would hide from the caller."""

    def __init__(self, receive: dist.Work) -> None:
        super().__init__()
        self._receive = receive

    def _wait(self, timeout: timedelta | None) -> None:
        self._receive.wait(timeout or NO_LIMIT)

    def is_completed(self) -> bool:
        return self._receive.is_completed()

    def _source_rank(self) -> int:
        return self._receive._source_rank()


class Block(Work):
    """Stands for a block's messages and asynchronous collectives, whose own works torch drops.

    NCCL may hang if its messages start one by one. But it must not know of the block before the
    end, or our own calls in between would become part of its batch.
    """

    def __init__(self, group: dist.ProcessGroup, batch: tuple[object, int] | None = None) -> None:
        """`batch` is the `message_batch` that the messages come from, if they do."""
        super().__init__()
        self.batch = batch
        self.works: list[Any] = []
        self._group = group
        self._has_ended = False
        self._error: BaseException | None = None
        self._messages: list[tuple[list[Tensor], Callable[[], Any]]] = []

    def add(self, name: str, tensors: Sequence[Tensor], peer: int, tag: int) -> None:
        own = list(tensors)
        self._messages.append((own, functools.partial(getattr(self._group, name), own, peer, tag)))

    def is_full(self) -> bool:
        return self.batch is not None and len(self._messages) == self.batch[1]

    def end(self, gpu: Channel) -> None:
        """Gloo's messages start beside the lane, which they would hold up until a peer answers."""
        messages, self._messages, self._has_ended = self._messages, [], True
        self.works += [start() for tensors, start in messages if not tensors[0].is_cuda]
        if on_gpu := [message for message in messages if message[0][0].is_cuda]:
            held = [tensor for tensors, _ in on_gpu for tensor in tensors]
            starts = [start for _, start in on_gpu]
            call = functools.partial(
                _torch_distributed.exchange_together, self._group, held[0].device, starts
            )
            self.works.append(gpu.issue("c10d::coalesced", call, [], held, asynchronous=True))

    def is_completed(self) -> bool:
        return self._has_ended and all(work.is_completed() for work in self.works)

    def exception(self) -> BaseException | None:
        errors = (work.exception() for work in self.works if isinstance(work, Work))
        return self._error or next(filter(None, errors), None)

    def _wait(self, timeout: timedelta | None) -> None:
        if not self._has_ended:
            raise RuntimeError("the message has not started, as its coalescing block has not ended")
        for work in self.works:
            if isinstance(work, Work):
                work.wait(timeout)
            elif not work.is_completed():
                # A message of gloo's hangs if it is waited for twice.
                try:
                    work.wait(timeout or NO_LIMIT)
                except RuntimeError as error:
                    self._error = error
        if self._error is not None:
            raise self._error

    def _plain_future(self) -> Future[Any]:
        if not self._has_ended:
            self._wait(None)
        futures = [work.get_future() for work in self.works]
        if len(futures) == 1:
            return futures[0]
        return torch.futures.collect_all(futures).then(lambda done: done.value() and [])
