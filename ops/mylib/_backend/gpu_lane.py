"""Runs one group's CUDA calls in order: asynchronous ones on a stream of the lane."""

import collections
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from mylib import _torch_distributed
from mylib._backend.work import Call, Work, late
from mylib._torch_streams import current_device, current_stream, is_capturing, set_stream

_POLL_SECONDS = 1e-4
_QUEUED = Work()


def hold_host(event: torch.Event, timeout: timedelta | None = None) -> None:
    """Polls, so that Ctrl-C ends it."""
    start = time.monotonic()
    while not event.query():
        if timeout is not None and time.monotonic() - start > timeout.total_seconds():
            raise late(timeout)
        time.sleep(_POLL_SECONDS)


class GpuLane:
    """Holds an asynchronous call's tensors until the stream that issued it has waited for it, or
    the call has ended. So the allocator cannot give their memory away early, and can afterwards."""

    def __init__(self, device: torch.device, check: Call) -> None:
        """`check` raises if a call has failed, without waiting."""
        self._device = device
        self._index = device.index
        self._check = check
        self._stream = torch.Stream(device, priority=-1)
        self._fork = torch.Event(device)
        # The end of the last asynchronous call. A communicator orders its own calls across streams,
        # but knows nothing of those that fall back. Events do not cross the border of a capture.
        self._last: torch.Event | None = None
        # Each call's end, and its tensors. A captured call has no end that the host could ask for.
        self._held: collections.deque[tuple[torch.Event | None, list[Tensor]]] = collections.deque()

    def run(self, call: Call) -> Work:
        if (self._last is not None or self._held) and not is_capturing():
            if self._last is not None:
                self._last.wait(current_stream(self._index))
                self._last = None
            self._release_ended()
        with _torch_distributed.without_autograd():
            call()
        return _QUEUED

    def start(
        self, name: str, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Work:
        if current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.start(name, call, outputs, inputs)
        issuer, captures = current_stream(self._index), is_capturing()
        if not captures:
            self._release_ended()
        held = _torch_distributed.dense_parts([*outputs, *inputs])
        self._fork.record(issuer)
        self._fork.wait(self._stream)
        end = torch.Event(self._device)
        set_stream(self._stream)
        try:
            with _torch_distributed.without_autograd():
                call()
        finally:
            set_stream(issuer)
            # A call that raises may have queued some of its kernels.
            end.record(self._stream)
            self._held.append((None if captures else end, held))
            if not captures:
                self._last = end
        return _Streamed(self, issuer, end, outputs, held)

    def mark(self) -> torch.Event:
        """Follows the lane's calls so far, and the current stream's work. Any thread may ask."""
        self._stream.wait_stream(current_stream(self._index))
        return self._stream.record_event()

    def close(self) -> None:
        """The communicator waits for its own calls, and this thread's stream for the others."""
        if self._held:
            current_stream(self._index).wait_stream(self._stream)
            self._held.clear()

    def _release_ended(self) -> None:
        while self._held:
            end, tensors = self._held[0]
            if tensors and end is not None and not end.query():
                return
            self._held.popleft()[1].clear()


class _Streamed(Work):
    """As with NCCL, waiting holds up the current stream, and the host only if it sets a limit."""

    def __init__(
        self,
        lane: GpuLane,
        issuer: torch.Stream,
        end: torch.Event,
        outputs: Sequence[Tensor],
        held: list[Tensor],
    ) -> None:
        super().__init__()
        self._lane = lane
        self._issuer = issuer
        self._end = end
        self._outputs = outputs
        self._held = held

    def is_completed(self) -> bool:
        if has_ended := self._end.query():
            self._held.clear()
        return has_ended

    def _wait(self, timeout: timedelta | None) -> None:
        waiter = current_stream(self._lane._index)
        self._end.wait(waiter)
        if timeout is not None:
            hold_host(self._end, timeout)
            self._lane._check()
        if timeout is not None or waiter == self._issuer:
            self._held.clear()

    def exception(self) -> BaseException | None:
        try:
            self._lane._check()
        except RuntimeError as error:
            return error
        return None

    def _plain_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=[self._lane._device])
        # It follows the stream on which it is completed. The lane's may hold later calls by now.
        with torch.cuda.Stream(self._lane._device) as stream:
            self._end.wait(stream)
            future.set_result(self.result())
        return future
