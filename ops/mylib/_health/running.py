"""Runs checks on all ranks, and ends with a report whatever happens to them."""

import argparse
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from mylib import _commands, _torch_private
from mylib._bench import symmetric
from mylib._health import machine
from mylib._health.report import Report
from mylib.testing import Context, Ranks, _placement

Check = Callable[[Context, argparse.Namespace], Report]

_REMEDY = "See docs/failures.md for the message. NCCL_DEBUG=INFO and MYLIB_LOG=info tell more."
_FAILURE_KEY = "mylib/failure of a check"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--world-size",
        type=_commands.positive,
        help="unless torchrun sets it (default: the visible GPUs, and 2 at least)",
    )


def run(
    checks: Sequence[Check],
    options: argparse.Namespace,
    seconds: float,
    publish: Callable[[Report], None],
) -> int:
    """Returns the exit status. Only rank 0 calls `publish`.

    A driver or a peer may block for ever, so the work is left to a thread that can be abandoned.
    """
    work = _Work(checks, options)
    thread = threading.Thread(target=work.run, daemon=True)
    # That is how torchrun ends the others, once a rank has failed.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        thread.start()
        thread.join(seconds)
        if thread.is_alive():
            work.fail(f"did not end within {seconds:g} s")
    except KeyboardInterrupt:
        work.fail("was interrupted")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report = work.conclude()
    if os.environ.get("RANK", "0") == "0" or not dist.is_torchelastic_launched():
        publish(report)
    signal.signal(signal.SIGTERM, usual)
    if thread.is_alive() or (work.has_failed and dist.is_torchelastic_launched()):
        sys.stdout.flush()
        os._exit(1)
    return 0 if report.is_healthy else 1


class _Work:
    def __init__(self, checks: Sequence[Check], options: argparse.Namespace) -> None:
        self.has_failed = False
        self._checks, self._options = checks, options
        self._report = Report()
        self._stage = "examining the machine"
        self._store: dist.Store | None = None
        self._lock = threading.Lock()

    def run(self) -> None:
        try:
            machine.examine(found := Report())
            self._add([found])
            self._options.tuning = machine.usable_tuning(Report())
            self._stage = "starting the ranks"
            self._with_torchrun() if dist.is_torchelastic_launched() else self._alone()
        except Exception as error:
            self.fail(f"failed: {error}")

    def fail(self, how: str) -> None:
        what = f"{self._stage} {how}"
        with self._lock:
            self.has_failed = True
            self._report.problem(what, _REMEDY)
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(_FAILURE_KEY, "", f"on rank {os.environ['RANK']}, {what}")

    def conclude(self) -> Report:
        with self._lock:
            final = Report()
            final.add(self._report)
        if self.has_failed and self._store is not None:
            with contextlib.suppress(RuntimeError):
                if not (first := self._store.get(_FAILURE_KEY).decode()).startswith("on rank 0,"):
                    final.problem(first, _REMEDY)
        return final

    def _add(self, reports: Sequence[Report]) -> None:
        with self._lock:
            for report in reports:
                self._report.add(report)

    def _each_check(self, on_all_ranks: Callable[[Check], Sequence[Report]]) -> None:
        for check in self._checks:
            self._stage, began = check.__name__.replace("_", " "), time.monotonic()
            self._add(on_all_ranks(check))
            if sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
                print(f"{self._stage}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        self._stage = "ending the ranks"

    def _alone(self) -> None:
        world_size = self._options.world_size or max(_placement.gpus(), 2)
        with Ranks(world_size, env=symmetric.ENVIRONMENT | {"MYLIB_TUNING": ""}) as ranks:
            self._each_check(lambda check: ranks.run(check, self._options, timeout=math.inf))

    def _with_torchrun(self) -> None:
        with _commands.joined_to_torchrun(tuning="") as context:
            # A connection of its own, since the group's may be held by a wait.
            self._store = _torch_private.store_of_world().clone()

            def on_all_ranks(check: Check) -> list[Report]:
                reports = [Report()] * context.world_size
                dist.all_gather_object(reports, check(context, self._options))
                return reports

            try:
                self._each_check(on_all_ranks)
            except Exception as error:
                # Before the peers learn that this rank is leaving, and blame that.
                self.fail(f"failed: {error}")
