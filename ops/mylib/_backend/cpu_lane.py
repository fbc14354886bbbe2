"""Runs one group's CPU calls in the order in which they were issued.

An asynchronous call is queued for a thread of the lane. But whoever needs its result first runs the
queue itself, so that a call that is waited for at once costs no switch of threads.
"""

import collections
import queue
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.futures import Future

from mylib import _torch_distributed
from mylib._backend.work import Call, Work, late


class CpuLane:
    def __init__(self) -> None:
        self._queued: collections.deque[_Queued] = collections.deque()
        self._turn = threading.RLock()
        # The thread that is running the queue. Calls that it issues come from futures' callbacks.
        # They go first, since the ranks differ in how much the main thread has queued by then.
        self._server: int | None = None
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def run(self, call: Call) -> None:
        with self._turn:
            if self._queued:
                self._serve()
            with _torch_distributed.without_autograd():
                call()

    def start(
        self, name: str, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Work:
        work = _Queued(self, call, outputs)
        if _torch_distributed.is_profiling():
            # The profiler does not see the lane's thread.
            _torch_distributed.record_until(f"{name} (async)", work.get_future())
        if self._server == threading.get_ident():
            work.run()
            return work
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="mylib-async", daemon=True)
            self._thread.start()
        self._queued.append(work)
        self._bell.put(True)
        return work

    def help_with(self, work: "_Queued") -> None:
        if self._turn.acquire(blocking=False):
            try:
                self._serve(until=work)
            finally:
                self._turn.release()

    def close(self) -> None:
        """Waits for the queued calls."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._bell.put(False)
            if self._server != threading.get_ident():
                thread.join()

    def _work(self) -> None:
        while self._bell.get():
            with self._turn:
                self._serve()

    def _serve(self, until: "_Queued | None" = None) -> None:
        if self._server is not None:
            return
        try:
            self._server = threading.get_ident()
            while self._queued and not (until is not None and until.is_completed()):
                self._queued.popleft().run()
        finally:
            self._server = None


class _Queued(Work):
    def __init__(self, lane: CpuLane, call: Call, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._lane = lane
        self._call: Call | None = call
        self._outputs = list(outputs)
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self._triggers: list[Future[None]] = []

    def run(self) -> None:
        assert self._call is not None
        try:
            with _torch_distributed.without_autograd():
                self._call()
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = RuntimeError("the collective was interrupted")
            raise
        finally:
            self._call = None
            self._running.release()
            self._announce()

    def is_completed(self) -> bool:
        return self._call is None

    def exception(self) -> BaseException | None:
        return self._error

    def _wait(self, timeout: timedelta | None) -> None:
        if timeout is None:
            self._lane.help_with(self)
        if not self.is_completed():
            if self._running.acquire(timeout=timeout.total_seconds() if timeout else -1):
                self._running.release()
            elif timeout:
                raise late(timeout)
        self.result()

    def result(self) -> list[Tensor]:
        if not self.is_completed():
            raise RuntimeError("the collective has no result yet; wait for it first")
        if self._error is not None:
            raise self._error
        return self._outputs

    def get_future(self) -> Future[Any]:
        # C++ takes `set_exception` for a result. Only a callback that raises gives it an error.
        trigger: Future[None] = Future()
        future = trigger.then(lambda _: self.result())
        self._triggers.append(trigger)
        if self.is_completed():
            self._announce()
        return future

    def _announce(self) -> None:
        """Two threads may do this at once."""
        while self._triggers:
            try:
                trigger = self._triggers.pop(0)
            except IndexError:
                return
            trigger.set_result(None)
