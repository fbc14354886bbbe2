"""Runs one group's CPU calls in the order in which they were issued.

An asynchronous call is queued for a thread of the lane. But whoever needs its result first runs the
queue itself, so that a call that is waited for at once costs no switch of threads.
"""

import collections
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future
from torch.profiler import record_function

from mylib import _torch_distributed, _torch_modes
from mylib._backend.cpu_future import LaneFuture
from mylib._backend.work import Call, Work, late

# After a call, the thread looks for the next one this much later. Waking it for each would take
# longer than a small call does.
_NAP_SECONDS = 2e-4


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether their ranges of memory meet. Slices of one buffer need not."""
    if not _torch_distributed.is_alias(first, second):
        return False
    if first.layout is not torch.strided or second.layout is not torch.strided:
        return True
    return first.data_ptr() < _end_of(second) and second.data_ptr() < _end_of(first)


def _end_of(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr() + reach * tensor.itemsize


class CpuLane:
    def __init__(self) -> None:
        self._queued: collections.deque[Call] = collections.deque()
        self._turn = threading.RLock()
        # The thread that is in a `call_back`. What it issues there goes ahead of the queue.
        self._calling_back: int | None = None
        self._serving = 0
        # The outputs of each call that has not ended, by the id of its work.
        self._unwritten: dict[int, Sequence[Tensor]] = {}
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._awaits_bell = True
        self._issued = 0
        self._thread: threading.Thread | None = None

    def run(self, call: Call) -> Work:
        with self._turn:
            if self._queued and self._calling_back is None:
                self._serve()
            with _torch_distributed.without_autograd():
                call()
        return _DONE

    def input_for_later(self, tensor: Tensor) -> Tensor:
        """A copy, so that the caller may reuse `tensor`, unless a queued call is to write it."""
        return _torch_modes.run_without_modes(self._copy_unless_unwritten, tensor)

    def _copy_unless_unwritten(self, tensor: Tensor) -> Tensor:
        queued = list(self._unwritten.values())
        if any(_overlap(tensor, each) for some in queued for each in some):
            return tensor
        with _torch_distributed.without_autograd():
            return tensor.clone()

    def start(
        self, name: str, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Work:
        work = _Queued(self, call, outputs)
        self._unwritten[id(work)] = outputs
        if _torch_distributed.is_profiling():
            # The profiler does not see the lane's thread. A span that lasted until the call's end
            # could outlast the profiler, and torch 2.11 then writes to freed memory.
            with record_function(f"{name} (async)"):
                pass
        if self._calling_back == threading.get_ident():
            work._run()
        else:
            self._enqueue(work._run)
        return work

    def call_back(self, callback: Call, ready: bool) -> None:
        """Runs it after all that is queued now. The calls that it makes take that place too."""
        if ready and self._turn.acquire(blocking=False):
            try:
                if self._calling_back is not None or not self._queued:
                    self._run_ahead(callback)
                    return
            finally:
                self._turn.release()
        self._enqueue(functools.partial(self._run_ahead, callback))

    def help_until(self, done: Callable[[], bool]) -> None:
        if not done() and self._turn.acquire(blocking=False):
            try:
                self._serve(done)
            finally:
                self._turn.release()

    def close(self) -> None:
        """Waits for the queued calls."""
        with self._turn:
            in_callback = self._serving > 0 or self._calling_back is not None
            self._serve()
            thread, self._thread = self._thread, None
        if thread is not None:
            self._bell.put(False)
            if not in_callback:
                thread.join()

    def _enqueue(self, item: Call) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="mylib-async", daemon=True)
            self._thread.start()
        self._queued.append(item)
        self._issued += 1
        if self._awaits_bell:
            self._awaits_bell = False
            self._bell.put(True)

    def _run_ahead(self, callback: Call) -> None:
        before, self._calling_back = self._calling_back, threading.get_ident()
        try:
            callback()
        finally:
            self._calling_back = before

    def _work(self) -> None:
        while self._bell.get():
            seen = None
            while seen != self._issued:
                seen = self._issued
                self._serve_if_queued()
                time.sleep(_NAP_SECONDS)
            self._awaits_bell = True
            # A call that came just before this has not rung.
            self._serve_if_queued()

    def _serve_if_queued(self) -> None:
        if self._queued:
            with self._turn:
                self._serve()

    def _serve(self, done: Callable[[], bool] = lambda: False) -> None:
        """A callback that waits for a later call comes here again."""
        self._serving += 1
        try:
            while self._queued and not done():
                _torch_modes.run_without_modes(self._queued.popleft())
        finally:
            self._serving -= 1


class _Done(Work):
    def __init__(self) -> None:
        super().__init__()
        self._result: Future[Any] = Future()
        self._result.set_result(_torch_distributed.work_result(succeeded=True))

    def get_future_result(self) -> Future[Any]:
        return self._result


_DONE = _Done()


class _Queued(Work):
    def __init__(self, lane: CpuLane, call: Call, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._lane = lane
        self._call: Call | None = call
        self._outputs = outputs
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self._triggers: list[Future[Any]] = []

    def _run(self) -> None:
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
            del self._lane._unwritten[id(self)]
            self._call = None
            self._running.release()
            self._announce()

    def is_completed(self) -> bool:
        return self._call is None

    def exception(self) -> BaseException | None:
        return self._error

    def _wait(self, timeout: timedelta | None) -> None:
        if timeout is None:
            self._lane.help_until(self.is_completed)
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
        return super().result()

    def get_future_result(self) -> Future[Any]:
        """The flight recorder learns of the call's end from this."""
        future: Future[Any] = Future()
        self._triggers.append(future)
        if self.is_completed():
            self._announce()
        return future

    def _future_for_callbacks(self) -> Future[Any]:
        future = LaneFuture(self._lane)
        future._follow(self._plain_future())
        return future

    def _plain_future(self) -> Future[Any]:
        # C++ takes `set_exception` for a result. Only a callback that raises gives it an error.
        return self.get_future_result().then(lambda _: self.result())

    def _announce(self) -> None:
        """Two threads may do this at once."""
        while self._triggers:
            try:
                trigger = self._triggers.pop(0)
            except IndexError:
                return
            trigger.set_result(_torch_distributed.work_result(self._error is None))
