"""Runs checks on all ranks, and ends with a report whatever happens to them."""

import argparse
import contextlib
import copy
import dataclasses
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch.distributed as dist

from mylib import _commands, _timing, _torch_private
from mylib._bench import symmetric
from mylib._health import machine
from mylib._health.report import Report
from mylib.testing import Context, Ranks, _placement

Check = Callable[[Context, argparse.Namespace], Report]

TIMES = "times"
"""The check that runs other libraries too. Their faults say nothing against the machine, and
mylib's own calls have passed the check of operators by then."""

_REMEDY = "See docs/failures.md for the message. NCCL_DEBUG=INFO and MYLIB_LOG=info tell more."
_FAILURE_KEY = "mylib/failure of a check"
_INTERRUPTED = 130
# For ranks of our own to give their stacks and end, and then again for the report.
_GRACE_SECONDS = 15
_LONGEST_SECONDS = 10**8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--world-size",
        type=_commands.positive,
        help="unless torchrun sets it (default: the visible GPUs, and 2 at least)",
    )


def run(
    checks: Mapping[str, Check],
    options: argparse.Namespace,
    seconds: float,
    publish: Callable[[Report], None],
) -> int:
    """Returns the exit status. Only rank 0 calls `publish`.

    A driver or a peer may block for ever, so the work is left to a thread that can be abandoned.
    """
    seconds, under_torchrun = min(seconds, _LONGEST_SECONDS), dist.is_torchelastic_launched()
    work = _Work(checks, options, time.monotonic() + seconds)
    thread = threading.Thread(target=work.run, daemon=True)
    # This needs no interpreter's lock, which a call into a driver may hold.
    faulthandler.dump_traceback_later(seconds + 2 * _GRACE_SECONDS, exit=True, file=2)
    with _noting_signals() as signals:
        with _output_on_stderr():
            thread.start()
            end = work.deadline + (0 if under_torchrun else _GRACE_SECONDS)
            while thread.is_alive() and not signals and time.monotonic() < end:
                thread.join(0.05)
        if is_abandoned := thread.is_alive():
            work.fail("was interrupted" if signals else f"did not end within {seconds:g} s")
        report = work.conclude()
        if _commands.is_publisher():
            publish(report)
        elif not report.complete:
            print(Report(findings=report.findings).text(), file=sys.stderr)
    faulthandler.cancel_dump_traceback_later()
    status = _INTERRUPTED if signal.SIGINT in signals else int(not report.is_healthy)
    if is_abandoned or (under_torchrun and not report.complete):
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    return status


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """With SIGTERM, torchrun ends the others once a rank has failed."""
    noted: list[int] = []
    usual = {
        number: signal.signal(number, lambda number, frame: noted.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield noted
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _output_on_stderr() -> Iterator[None]:
    """Standard output is for the report alone, whatever the ranks or NCCL print."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


class _Work:
    def __init__(
        self, checks: Mapping[str, Check], options: argparse.Namespace, deadline: float
    ) -> None:
        self.deadline = deadline
        self._checks, self._options = checks, options
        self._report = Report(check="machine")
        self._store: dist.Store | None = None

    def run(self) -> None:
        try:
            machine.examine(self._report)
            self._options.tuning = machine.usable_tuning(Report())
            self._report.check = "ranks"
            self._with_torchrun() if dist.is_torchelastic_launched() else self._alone()
        except Exception as error:
            self.fail(f"failed: {error}")

    def fail(self, how: str) -> None:
        report = self._report
        report.complete, what = False, f"the check of {report.check} {how}"
        is_wrong_sum = any(error in how for error in _timing.WRONG_SUMS_ON_OUR_ROUTES)
        if report.check == TIMES and not is_wrong_sum:
            report.warn(what, "`python -m mylib bench` repeats it.")
            return
        report.problem(what, _REMEDY)
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(_FAILURE_KEY, "", f"on rank {os.environ['RANK']}, {what}")

    def conclude(self) -> Report:
        final = copy.deepcopy(self._report)
        with contextlib.suppress(RuntimeError):
            if not final.complete and self._store and self._store.check([_FAILURE_KEY]):
                first = self._store.get(_FAILURE_KEY).decode()
                if not first.startswith(f"on rank {os.environ['RANK']},"):
                    final.problem(first, _REMEDY)
        return final

    def _each_check(self, on_all_ranks: Callable[[Check], Sequence[Report]]) -> None:
        for name, check in self._checks.items():
            self._report.check, began = name, time.monotonic()
            for report in on_all_ranks(check):
                self._report.add(report)
            if sys.stderr.isatty() and _commands.is_publisher():
                print(f"Checked {name} in {time.monotonic() - began:.0f} s", file=sys.stderr)

    def _alone(self) -> None:
        gpus = _placement.gpus()
        least = 1 if machine.has_exclusive_gpu(self._report) else 2
        environment = symmetric.ENVIRONMENT | {"MYLIB_TUNING": ""}
        with Ranks(self._options.world_size or max(gpus, least), env=environment) as ranks:
            used = {_placement.CPU: 0, _placement.OWN_GPU: ranks.world_size}.get(ranks.placement, 1)
            if used < gpus:
                is_meant = ranks.placement == _placement.OWN_GPU
                (self._report.warn if is_meant else self._report.problem)(
                    f"only {used} of {gpus} GPUs were checked",
                    "Leave out --world-size and MYLIB_TEST_PLACEMENT.",
                )
            self._each_check(
                lambda check: ranks.run(
                    check, self._options, timeout=max(round(self.deadline - time.monotonic()), 1)
                )
            )

    def _with_torchrun(self) -> None:
        with _commands.joined_to_torchrun(tuning="") as context:
            # A connection of its own, since the group's may be held by a wait.
            self._store = _torch_private.store_of_world().clone()
            try:
                used, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _placement.gpus()
                if context.device.type == "cuda" and used < gpus:
                    self._report.warn(
                        f"only {used} of {gpus} GPUs were checked",
                        "Pass --nproc-per-node gpu to torchrun.",
                    )
                self._share_machines()
                self._each_check(lambda check: _commands.gathered(check(context, self._options)))
            except Exception as error:
                # Before the peers learn that this rank is leaving, and blame that.
                self.fail(f"failed: {error}")

    def _share_machines(self) -> None:
        own = self._report.findings
        own[:] = dict.fromkeys(
            dataclasses.replace(finding, what=f"on {host}, {finding.what}")
            for host, findings in _commands.gathered((socket.gethostname(), own))
            for finding in findings
        )
