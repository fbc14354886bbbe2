"""mylib.testing itself."""

import os
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

import pytest
import torch

from mylib.testing import RankError, Ranks
from reference import allreduce


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, placement="cpu") as ranks:
        yield ranks


def identify(ctx, offset=0):
    print("hello from", ctx.rank)
    return ctx.rank + offset, os.getpid()


def fail_while_rank_0_waits(ctx):
    assert ctx.rank == 0, "a message of the test's"
    allreduce(torch.ones(1))


def oversleep(ctx):
    time.sleep(1000 * ctx.rank)


def skip(ctx):
    pytest.skip("a reason")


def crash(ctx):
    if ctx.rank == 1:
        os._exit(7)


def refuse_on_rank_0(ctx):
    if ctx.rank == 0:
        with pytest.raises(ValueError, match="op"):
            allreduce(torch.ones(1), op="product")


def count_ranks(ctx):
    return allreduce(torch.ones(1)).item()


def test_a_spoilt_communicator_is_replaced(ranks):
    ranks.run(refuse_on_rank_0)
    assert ranks.run(count_ranks) == [2, 2]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except OSError:
        return False


def test_ranks_live_on_and_return_results(ranks, capsys):
    first, second = ranks.run(identify), ranks.run(identify, offset=10)
    assert second == [(rank + 10, pid) for rank, pid in first]
    assert "[rank 1] hello from 1" in capsys.readouterr().out
    with pytest.raises(unittest.SkipTest, match="a reason"):
        ranks.run(skip)
    assert ranks.run(identify) == first
    with pytest.raises(ValueError, match="top of a module"):
        ranks.run(lambda ctx: None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fail_while_rank_0_waits, r"(?s)rank 1 raised.*a message of the test's.*rank 0 was still"),
        (oversleep, r"(?s)rank 1 timed out after 4 s.*in oversleep"),
        (crash, "rank 1 exited with status 7"),
    ],
)
def test_a_failure_is_reported_and_ends_the_ranks(ranks, function, message):
    pids = [pid for _, pid in ranks.run(identify)]
    with pytest.raises(RankError, match=message):
        ranks.run(function, timeout=4)
    assert not any(map(is_running, pids))


SCRIPT = """
import os, time
from mylib.testing import Ranks

class Number(int):
    pass

def pid(ctx, zero):
    return Number(os.getpid() + zero)

def hang(ctx):
    time.sleep(1000)

if __name__ == "__main__":
    ranks = Ranks(2, placement="cpu")
    print(*ranks.run(pid, Number(0)), flush=True)
    ranks.run(hang)
"""


def test_no_rank_outlives_a_killed_test_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE
    ) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.send_signal(signal.SIGKILL)
    assert len(pids) == 2
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
