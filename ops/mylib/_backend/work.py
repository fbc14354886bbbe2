"""What a call on a process group returns."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from mylib import _torch_distributed

Call = Callable[[], object]
NO_LIMIT = timedelta(0)


class _Lookup(threading.local):
    found: "list[Work] | None" = None
    """While `behind` runs on this thread, the list that a work adds itself to."""


_lookup = _Lookup()
_held_by_torch: list["Work"] = []


class Work(dist.Work):
    """One that is over, as a call without `async_op` is. The lanes make the others.

    Torch's own work around a future is no use here, since its `wait` swallows errors.
    """

    _limit: timedelta | None = None
    """The timeout that the call was given, for a `wait` that has none."""
    _outputs: Sequence[Tensor] = ()
    _weak_outputs: Sequence[weakref.ref[Tensor]] = ()
    _was_waited_for = False

    def wait(self, timeout: timedelta | None = NO_LIMIT) -> bool:
        self._wait(timeout if timeout is not None and timeout > NO_LIMIT else self._limit)
        self._was_waited_for = True
        return True

    def _wait(self, timeout: timedelta | None) -> None:
        pass

    def get_future(self) -> Future[Any]:
        if _lookup.found is not None:
            _lookup.found.append(self)
            return Future()
        # DDP's C++ attaches no callback of the user's, and sees errors only in a plain future.
        if _torch_distributed.caller_names("get_future"):
            return self._future_for_callbacks()
        return self._plain_future()

    def _future_for_callbacks(self) -> Future[Any]:
        """For callbacks that may make collectives."""
        return self._plain_future()

    def _plain_future(self) -> Future[Any]:
        raise RuntimeError("a call without async_op has no future")

    def result(self) -> list[Tensor]:
        if not self._weak_outputs:
            return list(self._outputs)
        alive = (output() for output in self._weak_outputs)
        return [output for output in alive if output is not None]

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    if not _torch_distributed.HAS_PYTHON_BACKENDS:

        def __del__(self) -> None:
            """Stays alive while C++ holds it, as DDP's `join` does: the C++ half alone would hang.

            It may then outlive its use until the next such work, so it must not keep the tensors
            that its caller has already taken.
            """
            if _torch_distributed is not None and _torch_distributed.is_held_by_cpp(self):
                if self._was_waited_for:
                    self._weak_outputs = [weakref.ref(output) for output in self._outputs]
                    self._outputs = ()
                for work in _held_by_torch[:]:
                    if not _torch_distributed.is_held_by_cpp(work):
                        _forget(work)
                _held_by_torch.append(self)


def _forget(work: Work) -> None:
    """Another thread may have done so."""
    with contextlib.suppress(ValueError):
        _held_by_torch.remove(work)


def behind(holder: dist.Work, get_future: Callable[[dist.Work], object]) -> Work | None:
    """Our work, if torch has wrapped one in `holder`. Torch's own `get_future` leads to it."""
    if type(holder) is not dist.Work:
        return None
    found = _lookup.found = []
    try:
        with contextlib.suppress(RuntimeError):
            get_future(holder)
    finally:
        _lookup.found = None
    return found[0] if found else None


def late(timeout: timedelta) -> RuntimeError:
    return RuntimeError(
        f"timed out after {timeout.total_seconds():g} s waiting for a collective, which goes on"
    )


def in_turn(calls: Sequence[Call]) -> Call:
    return calls[0] if len(calls) == 1 else functools.partial(_each, calls)


def _each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()
