"""What a call on a process group returns."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

Call = Callable[[], object]
NO_LIMIT = timedelta(0)


class Work(dist.Work):
    """One that is over, as a call without `async_op` is. The lanes make the others.

    Torch's own work around a future is no use here, since its `wait` swallows errors.
    """

    _limit: timedelta | None = None
    """The timeout that the call was given, for a `wait` that has none."""

    def wait(self, timeout: timedelta | None = NO_LIMIT) -> bool:
        self._wait(timeout if timeout is not None and timeout > NO_LIMIT else self._limit)
        return True

    def _wait(self, timeout: timedelta | None) -> None:
        pass

    def _plain_future(self) -> Future[Any]:
        """For callbacks that make no collective."""
        return self.get_future()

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


DONE = Work()


def late(timeout: timedelta) -> RuntimeError:
    return RuntimeError(
        f"timed out after {timeout.total_seconds():g} s waiting for a collective, which goes on"
    )


def in_turn(calls: Sequence[Call]) -> Call:
    return functools.partial(_each, calls)


def _each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()
