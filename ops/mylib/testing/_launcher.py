"""Imports torch once, forks the ranks, and sees to it that none outlives the test process."""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from mylib.testing import _placement, _rank

_GRACE_SECONDS = 5


def main() -> None:
    placement, folder_name, lifeline, channels = json.loads(sys.argv[1])
    folder = Path(folder_name)
    ranks = {}
    for rank, channel in enumerate(channels):
        if (pid := os.fork()) == 0:
            for other in set(channels) - {channel}:
                os.close(other)
            log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ.update(_placement.environment_of(placement, rank, len(channels)))
            (folder / f"{rank}.pid").write_text(str(os.getpid()))
            _rank.serve(rank, len(channels), placement, folder, Connection(channel), lifeline)
            return
        ranks[pid] = rank
    for channel in channels:
        os.close(channel)

    while not select.select([lifeline], [], [], 0.02)[0]:
        _reap(ranks, folder)
    deadline = time.monotonic() + _GRACE_SECONDS
    # Killing a rank under MPS can wedge the GPU. There the ranks end themselves.
    while _reap(ranks, folder) and (placement == _placement.MPS or time.monotonic() < deadline):
        time.sleep(0.01)
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    shutil.rmtree(folder, ignore_errors=True)
    # Whatever the ranks have started, and this process.
    os.killpg(0, signal.SIGKILL)


def _reap(ranks: dict[int, int], folder: Path) -> bool:
    """Records the ranks that have exited. Returns whether any is left."""
    for pid in list(ranks):
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            draft = folder / "status"
            with contextlib.suppress(OSError):
                draft.write_text(str(os.waitstatus_to_exitcode(status)))
                draft.rename(folder / f"{ranks[pid]}.status")
            del ranks[pid]
    return bool(ranks)
