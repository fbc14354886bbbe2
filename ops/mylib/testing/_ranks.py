"""A set of long-lived ranks, as the test process sees it."""

import atexit
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable, Collection, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from mylib.testing import _mps, _placement
from mylib.testing._request import Reply, Request

DEFAULT_TIMEOUT = 120.0
_START_TIMEOUT = 300.0
# How long the other ranks get to report, once one has failed.
_GRACE_SECONDS = 2.0


class RankError(AssertionError):
    """A rank raised, exited or timed out. The message has each rank's traceback."""


class Ranks:
    """Processes that run one function after another. They start anew after a failure.

    Args:
        placement: Default: `mylib.testing.placement(world_size)`.
        env: Added to the ranks' environment.
        killable: Avoid MPS, under which a rank must never be killed or stopped.
    """

    def __init__(
        self,
        world_size: int,
        *,
        placement: str | None = None,
        env: Mapping[str, str] | None = None,
        killable: bool = False,
    ) -> None:
        if not isinstance(world_size, int) or world_size < 1:
            raise ValueError(f"world_size must be at least 1, not {world_size!r}")
        chosen = _placement.checked(placement or _placement.placement(world_size), world_size)
        self.world_size = world_size
        self.placement = _placement.TIME_SLICED if killable and chosen == _placement.MPS else chosen
        self._env = dict(env or {})
        self._channels: list[Connection] = []
        self._renew = False

    def run(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        timeout: float = DEFAULT_TIMEOUT,
        may_exit: Collection[int] = (),
        **kwargs: Any,
    ) -> list[Any]:
        """Calls `function(context, *args, **kwargs)` on every rank, and returns the results.

        Arguments and results are pickled. The ranks in `may_exit` give None if they die.
        """
        return self._run(function, args, kwargs, timeout, may_exit)

    def _run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float,
        may_exit: Collection[int],
    ) -> list[Any]:
        __tracebackhide__ = True
        request = Request.of(function, (args, kwargs), self._renew)
        try:
            if not self._channels:
                self._start()
                self._exchange(Request.of(_ready, ((), {}), False), _START_TIMEOUT, ())
            replies = self._exchange(request, timeout, may_exit)
        except BaseException:
            self.close()
            raise
        positions = {reply.position for reply in replies.values()}
        self._renew = None in positions or len(positions) > 1
        skips = [reply.skipped for reply in replies.values() if reply.skipped is not None]
        if len(replies) < self.world_size or 0 < len(skips) < self.world_size:
            self.close()
        if skips:
            raise unittest.SkipTest(skips[0])
        return [pickle.loads(replies.get(rank, Reply()).value) for rank in range(self.world_size)]

    def close(self) -> None:
        """Ends the ranks, and all that they have started."""
        if not self._channels:
            return
        atexit.unregister(self.close)
        while self._channels:
            self._channels.pop().close()
        os.close(self._lifeline)
        self._launcher.wait()
        if self.placement == _placement.MPS:
            _mps.daemon.release()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | dict(os.environ) | self._env
        inherited = []
        if self.placement == _placement.MPS:
            _mps.daemon.acquire()
            env |= _mps.daemon.environment
            inherited.append(_mps.daemon.lease)
        self._folder = Path(tempfile.mkdtemp(prefix="mylib-ranks-"))
        self._printed = [0] * self.world_size
        for rank in range(self.world_size):
            (self._folder / f"{rank}.log").touch()
        ours, theirs = zip(*(Pipe() for _ in range(self.world_size)), strict=True)
        channels = [end.fileno() for end in theirs]
        lifeline, self._lifeline = os.pipe()
        self._launcher = subprocess.Popen(
            [
                *(sys.executable, "-c", "from mylib.testing._launcher import main; main()"),
                json.dumps([self.placement, str(self._folder), lifeline, channels]),
            ],
            stdin=subprocess.DEVNULL,
            env=env,
            pass_fds=[lifeline, *channels, *inherited],
            start_new_session=True,
        )
        os.close(lifeline)
        for end in theirs:
            end.close()
        self._channels = list(ours)
        self._renew = False
        atexit.register(self.close)

    def _exchange(
        self, request: Request, timeout: float, may_exit: Collection[int]
    ) -> dict[int, Reply]:
        __tracebackhide__ = True
        for channel in self._channels:
            with contextlib.suppress(ConnectionError):
                channel.send(request)
        replies: dict[int, Reply] = {}
        problems: list[str] = []
        waiting = dict(enumerate(self._channels))
        deadline = time.monotonic() + timeout
        while waiting and time.monotonic() < deadline:
            wait(list(waiting.values()), 0.05)
            for rank, channel in list(waiting.items()):
                status = self._exit_status(rank)
                if (reply := _receive(channel)) is not None:
                    replies[rank] = reply
                    if reply.traceback is not None:
                        problems.append(f"rank {rank} raised:\n{reply.traceback}")
                elif status is None:
                    continue
                elif rank not in may_exit:
                    problems.append(f"rank {rank} exited with status {status}:\n{self._news(rank)}")
                del waiting[rank]
            if problems or any(reply.skipped is not None for reply in replies.values()):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if problems or all(reply.skipped is None for reply in replies.values()):
            late = "was still running" if problems else f"timed out after {timeout:g} s"
            problems += [f"rank {rank} {late}:\n{self._stack(rank)}" for rank in waiting]
        for rank in range(self.world_size):
            for line in self._news(rank).splitlines():
                print(f"[rank {rank}] {line}")
        if problems:
            raise RankError("\n".join(problems))
        return replies

    def _exit_status(self, rank: int) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return int((self._folder / f"{rank}.status").read_text())
        return self._launcher.poll()

    def _news(self, rank: int) -> str:
        """What the rank has printed since the last look."""
        with open(self._folder / f"{rank}.log", "rb") as log:
            log.seek(self._printed[rank])
            text = log.read()
        self._printed[rank] += len(text)
        return text.decode(errors="replace")

    def _stack(self, rank: int) -> str:
        with contextlib.suppress(OSError, ValueError):
            os.kill(int((self._folder / f"{rank}.pid").read_text()), signal.SIGUSR1)
            time.sleep(0.1)
        return self._news(rank)


def _receive(channel: Connection) -> Reply | None:
    try:
        return channel.recv() if channel.poll() else None
    except (EOFError, ConnectionError):
        time.sleep(0.01)
        return None


def _ready(context: object) -> None:
    """Keeps the ranks' start out of the first function's time."""
