"""Ranks that are killed at a random moment, or stopped. `--kills` asks for more of the first."""

import contextlib
import os
import random
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import mylib
from every_call import (
    KINDS,
    ROUTES_OF_SUMS,
    connect,
    error_of,
    is_poisoned,
    on_route,
    options_of,
    prepare,
)
from mylib.testing import Ranks, on_ranks
from reference import needs_gpu
from test_graphs import capture

# The route, and whether the calls are replayed. One rank is killed in each.
WAYS = [
    ("default", False),
    ("nccl_beside_heaps", False),
    ("host", False),
    ("default", True),
    ("nccl", True),
]
WORLD_SIZE = len(WAYS) + 1


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(-(-metafunc.config.getoption("kills") // len(WAYS))))


def make_calls(comm, kinds, replayed):
    """Returns a function that makes some and gives their results with the right ones."""
    calls, expected = zip(*(prepare(comm, kind) for kind in kinds), strict=True)
    if not replayed:
        return lambda: zip([call() for call in calls], expected, strict=True)
    graph, results = capture(lambda: [call() for call in calls])

    # A graph does not keep its inputs alive, and the calls do.
    def replay(inputs=calls):
        graph.replay()
        return zip(results, expected, strict=True)

    return replay


def describe(comm, result, right):
    wrong = (result != right) & ~result.isnan()
    try:
        state = comm.check()
    except RuntimeError as error:
        state = error
    return (
        f"of {list(result.shape)}, {result.isnan().sum()} are NaN and {wrong.sum()} are wrong, at "
        f"{wrong.nonzero()[:3].tolist()}: {result[wrong][:6]} for {right[wrong][:6]}; {state}"
    )


def call_until_it_fails(comm, calls):
    try:
        while True:
            for result, right in calls():
                if not torch.equal(result, right):
                    assert result.is_cuda
                    assert is_poisoned(result), describe(comm, result, right)
                    comm.check()
                    pytest.fail("a result was poisoned, and nothing was raised")
    except RuntimeError as error:
        return str(error)


def lose_one_rank_after_another(ctx, seed, victims, folder, ways, all_kinds):
    """Writes down how long each death took to notice, since most ranks return nothing."""
    store = dist.FileStore(str(folder / "store"), -1)
    shared, alive = random.Random(seed), list(range(ctx.world_size))
    for victim, (route, replayed) in zip(victims, ways, strict=True):
        on_gpu = ctx.device.type == "cuda"
        members = {"rank": alive.index(ctx.rank), "world_size": len(alive)}
        options = options_of(route) if on_gpu else {}
        name = f"without {victim}"
        with mylib.init(device=ctx.device, store=store, name=name, **members, **options) as comm:
            kinds = shared.sample([k for k in all_kinds if not (replayed and k == "sparse")], 3)
            calls = make_calls(comm, kinds, replayed and on_gpu)
            assert all(torch.equal(*pair) for pair in calls())
            delay = shared.uniform(0.001, 0.3)
            if ctx.rank == victim:
                store.set(name, str(time.monotonic() + delay))
                # Unhandled, it kills as SIGKILL does, wherever the rank is.
                signal.setitimer(signal.ITIMER_REAL, delay)
            error = call_until_it_fails(comm, calls)
            took = time.monotonic() - float(store.get(name))
            (folder / f"noticed {victim} {ctx.rank}").write_text(str(took))
            assert re.search(f"rank {alive.index(victim)} has exited", error), error
            del calls
        alive.remove(victim)
    with mylib.init(
        device=ctx.device,
        store=store,
        name="left",
        rank=alive.index(ctx.rank),
        world_size=len(alive),
    ) as comm:
        assert all(torch.equal(*pair) for pair in make_calls(comm, KINDS, replayed=False)())


def check_kills(seed, folder, world_size, ways, kinds):
    victims = random.Random(seed).sample(range(world_size), len(ways))
    with Ranks(world_size, killable=True) as ranks:
        arguments = seed, victims, folder, ways, kinds
        ranks.run(lose_one_rank_after_another, *arguments, may_exit=victims, timeout=300)
    noticed = [float(file.read_text()) for file in folder.glob("noticed *")]
    print(f"The slowest of {len(noticed)} survivors took {max(noticed):.2f} s")
    assert len(noticed) == sum(range(world_size - len(ways), world_size))
    assert min(noticed) > 0
    assert max(noticed) < 5


def test_survivors_name_the_killed_rank_and_start_again(seed, tmp_path):
    check_kills(seed, tmp_path, WORLD_SIZE, WAYS, list(KINDS))


@needs_gpu
@pytest.mark.parametrize("route", ROUTES_OF_SUMS)
def test_a_rank_is_killed_in_turns_or_in_a_window(route, tmp_path):
    ways = [(route, False), (route, True)]
    check_kills(0, tmp_path, 4, ways, ["push", "lossless", "norm_chunks"])


def pids_of(ctx):
    pids = [None] * ctx.world_size
    dist.all_gather_object(pids, os.getpid())
    return pids


@pytest.mark.parametrize(("route", "kind"), on_route("default", "push") + on_route("nccl", "push"))
@on_ranks(2, killable=True)
def test_a_stopped_rank_is_waited_for_until_the_timeout(ctx, route, kind):
    pids = pids_of(ctx)
    with connect(ctx, route, timeout=5 if ctx.device.type == "cuda" else 2) as comm:
        call, expected = prepare(comm, kind)
        assert torch.equal(call(), expected)
        for briefly in (True, False):
            dist.barrier()
            if ctx.rank == 1:
                os.kill(pids[1], signal.SIGSTOP)
            elif briefly:
                threading.Timer(0.7, os.kill, (pids[1], signal.SIGCONT)).start()
            if briefly:
                assert torch.equal(call(), expected)
        if ctx.rank == 1:
            # On a GPU it may still find all that it needs for this call.
            with contextlib.suppress(RuntimeError):
                result = call()
                assert torch.equal(result, expected) or is_poisoned(result)
        assert re.search("rank 0 timed out after .* rank 1", error_of(comm, call))
        os.kill(pids[1], signal.SIGCONT)
        dist.barrier()


@on_ranks(2, killable=True)
def test_time_in_which_the_whole_job_is_stopped_does_not_count(ctx):
    pids = pids_of(ctx)
    timeout = 4 if ctx.device.type == "cuda" else 2
    with connect(ctx, timeout=timeout) as comm:
        call, expected = prepare(comm, "push")
        dist.barrier()
        if ctx.rank == 1:
            # For rank 0, which is in its wait, this is no different.
            time.sleep(0.3)
            os.kill(pids[0], signal.SIGSTOP)
            time.sleep(timeout + 0.5)
            os.kill(pids[0], signal.SIGCONT)
            time.sleep(0.2)
        assert torch.equal(call(), expected)
