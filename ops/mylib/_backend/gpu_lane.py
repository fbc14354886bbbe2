"""Runs one group's CUDA calls in order: asynchronous ones on a stream of the lane."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from mylib import _torch_distributed
from mylib._backend.work import Call, Work, late

_POLL_SECONDS = 1e-4


def hold_host(event: torch.cuda.Event, timeout: timedelta | None = None) -> None:
    """Polls, so that Ctrl-C ends it."""
    start = time.monotonic()
    while not event.query():
        if timeout is not None and time.monotonic() - start > timeout.total_seconds():
            raise late(timeout)
        time.sleep(_POLL_SECONDS)


class GpuLane:
    def __init__(self, device: torch.device, check: Call) -> None:
        """`check` raises if a call has failed, without waiting."""
        self._device = device
        self._check = check
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._fork = torch.cuda.Event()
        # The end of the last asynchronous call. A communicator orders its own calls across streams,
        # but knows nothing of those that fall back. Events do not cross the border of a capture.
        self._last: torch.cuda.Event | None = None

    def run(self, call: Call) -> None:
        if self._last is not None and not torch.cuda.is_current_stream_capturing():
            self._last.wait(torch.cuda.current_stream(self._device))
            self._last = None
        with _torch_distributed.without_autograd():
            call()

    def start(
        self, name: str, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> "_Streamed":
        self._fork.record(torch.cuda.current_stream(self._device))
        self._fork.wait(self._stream)
        for tensor in (*outputs, *inputs):
            for part in _torch_distributed.dense_parts(tensor):
                part.record_stream(self._stream)
        end = torch.cuda.Event()
        with self._stream, _torch_distributed.without_autograd():
            call()
            end.record(self._stream)
            if not torch.cuda.is_current_stream_capturing():
                self._last = end
        return _Streamed(self._device, end, outputs, self._check)

    def mark(self) -> torch.cuda.Event:
        """Follows the lane's calls so far, and the current stream's work."""
        return self.start("", lambda: None, [], [])._end

    def close(self) -> None:
        """The communicator waits for its own calls."""


class _Streamed(Work):
    """As with NCCL, waiting holds up the current stream, and the host only if it sets a limit."""

    def __init__(
        self, device: torch.device, end: torch.cuda.Event, outputs: Sequence[Tensor], check: Call
    ) -> None:
        super().__init__()
        self._device = device
        self._end = end
        self._check = check
        self._outputs = list(outputs)

    def is_completed(self) -> bool:
        return self._end.query()

    def _wait(self, timeout: timedelta | None) -> None:
        self._end.wait(torch.cuda.current_stream(self._device))
        if timeout is not None:
            hold_host(self._end, timeout)
            self._check()

    def exception(self) -> BaseException | None:
        try:
            self._check()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=[self._device])
        # It follows the stream on which it is completed. The lane's may hold later calls by now.
        with torch.cuda.Stream(self._device):
            self._wait(None)
            future.set_result(self._outputs)
        return future
