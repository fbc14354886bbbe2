"""Each kernel and route, when a peer disagrees, leaves or is late."""

import re
import time

import pytest
import torch
import torch.distributed as dist

from every_call import KINDS, connect, error_of, is_poisoned, on_route, prepare
from mylib.testing import Ranks, on_ranks
from reference import allreduce, needs_gpu
from test_graphs import capture

CALLS = [
    *on_route("default", *KINDS),
    *on_route("host", "push", "two_shot", "lookup_chunks", "sparse", "linear_chunks"),
    *on_route("host", "push_gather", "uneven_alltoall"),
    *on_route("nccl", "push_gather", "push_scatter", "staged_scatter", "uneven_alltoall"),
    *on_route("nccl", "push", "streamed", "bags", "sparse", "norm", "linear", "linear_norm"),
    *on_route("nccl_beside_heaps", "push", "push_lookup"),
    *on_route("host", "lossless"),
    *on_route("in_turns", "two_shot", "chunks", "streamed", "lossless", "norm"),
    *on_route("nccl_window", "push", "norm_chunks"),
]


def after_one_right_call(comm, kind):
    call, expected = prepare(comm, kind)
    assert torch.equal(call(), expected)
    dist.barrier()
    return call


@pytest.mark.parametrize(("route", "kind"), CALLS)
@on_ranks(3)
def test_a_rank_that_disagrees(ctx, route, kind):
    with connect(ctx, route, timeout=30) as comm:
        after_one_right_call(comm, kind)
        call, _ = prepare(comm, kind, more=2 * (ctx.rank == 1))
        assert re.search("disagree: .*rank 1 called", error_of(comm, call))
        dist.barrier()


@pytest.mark.parametrize(("route", "kind"), CALLS)
@on_ranks(3)
def test_a_rank_that_leaves(ctx, route, kind):
    with connect(ctx, route, timeout=30) as comm:
        call = after_one_right_call(comm, kind)
        if ctx.rank != 1:
            assert re.search("rank 1 (has exited|stopped)", error_of(comm, call))
    dist.barrier()


@pytest.mark.parametrize(
    ("route", "kind"),
    [
        *on_route("default", "push_lookup", "bags", "sparse"),
        *on_route("across_hosts", "push"),
        *on_route("nccl_window", "push"),
    ],
)
@on_ranks(2)
def test_a_rank_that_is_late(ctx, route, kind):
    dist.barrier()
    with connect(ctx, route, timeout=4 if ctx.device.type == "cuda" else 1) as comm:
        call = after_one_right_call(comm, kind)
        if ctx.rank == 0:
            who = "another rank" if route == "across_hosts" else "rank 1"
            assert re.search(f"timed out after .* waiting for {who}", error_of(comm, call))
        dist.barrier()


@needs_gpu
@pytest.mark.parametrize("route", ["default", "host", "nccl", "nccl_window", "across_hosts"])
@on_ranks(2)
def test_replays_are_right_until_close(ctx, route):
    with connect(ctx, route) as comm:
        calls, expected = zip(*(prepare(comm, k) for k in KINDS if k != "sparse"), strict=True)
        graph, results = capture(lambda: [call() for call in calls])
        for _ in range(2):
            graph.replay()
            assert all(map(torch.equal, results, expected))
        dist.barrier()
    graph.replay()
    assert all(map(is_poisoned, results))


@needs_gpu
@on_ranks(2)
def test_an_aborted_nccl_breaks_no_capture_after_close(ctx):
    with connect(ctx, "nccl", timeout=30) as comm:
        after_one_right_call(comm, "push")
        error_of(comm, prepare(comm, "push", more=ctx.rank)[0])
    call, expected = prepare(ctx.comm, "push")
    graph, result = capture(lambda: time.sleep(2) or call())
    graph.replay()
    assert torch.equal(result, expected)


@needs_gpu
@pytest.mark.parametrize("difference", ["dtype", "refusals"])
@on_ranks(3)
def test_across_hosts_no_call_succeeds_unless_all_confirm_it(ctx, difference):
    odd = ctx.rank == 1
    dtype = torch.float16 if odd and difference == "dtype" else torch.bfloat16
    x = torch.ones(100, dtype=dtype, device="cuda")
    with connect(ctx, "across_hosts", timeout=30) as comm:
        assert (allreduce(x.float(), group_name=comm.name) == 3).all()
        if odd and difference == "refusals":
            with pytest.raises(ValueError, match="op"):
                allreduce(x, op="product", group_name=comm.name)
        assert "MYLIB_CHECK=1" in error_of(comm, lambda: allreduce(x, group_name=comm.name))
        dist.barrier()


@pytest.mark.parametrize(("route", "kind"), on_route("default", "push") + on_route("nccl", "push"))
@on_ranks(3)
def test_the_error_tells_the_whole_story(ctx, route, kind):
    xs = [torch.ones(count, device=ctx.device) for count in (10, 10, 20, 30 + (ctx.rank == 2))]
    with connect(ctx, route) as comm:
        for x in xs[:-1]:
            allreduce(x, group_name=comm.name)
        error = error_of(comm, lambda: allreduce(xs[-1], group_name=comm.name))
        dist.barrier()
    options = "dtype=float32, op=sum, codec=none, algorithm=auto, bias=none"
    unit = "step" if ctx.device.type == "cuda" else "call"
    lines = f"""
  {unit}s 1 to 2: allreduce(size=10, {options})
  {unit} 3: allreduce(size=20, {options})
"""
    assert re.match(r"(rank . stopped: )?ranks disagree: rank . called allreduce\(size=3", error)
    assert re.search(rf"\nRank . had reached {unit} 4: allreduce\(size=3", error)
    assert f"Last calls of rank 2:{lines}  {unit} 4: allreduce(size=31, {options})" in error
    assert re.search(f"Last calls of ranks? 0.*:{re.escape(lines)}", error)


@on_ranks(2)
def test_the_error_says_how_long_a_rank_waited(ctx):
    with connect(ctx) as comm:
        call = after_one_right_call(comm, "push")
        if ctx.rank == 1:
            time.sleep(1.5)
        else:
            waited = re.search(r"rank 0 waited for it for ([\d.]+) s", error_of(comm, call))
            assert float(waited[1]) > 0.5


@needs_gpu
@on_ranks(2)
def test_the_last_calls_are_those_before_the_failure_in_replays_too(ctx):
    xs = [torch.ones(count, device="cuda") for count in (10, 20 + ctx.rank, 30)]
    with connect(ctx) as comm:
        good, bad, later = (capture(lambda x=x: allreduce(x, group_name=comm.name))[0] for x in xs)
        for graph in [good] * 40 + [bad] + [later] * 40:
            graph.replay()
        with pytest.raises(RuntimeError, match=r"to 40: allreduce\(size=10,.*\n  step 41") as error:
            comm.check()
        assert "size=30" not in str(error.value)
        dist.barrier()


@on_ranks(2)
def test_empty_against_an_allreduce(ctx):
    on_gpu = ctx.device.type == "cuda"
    dist.barrier()
    with connect(ctx, timeout=4 if on_gpu else 60) as comm:
        call = (lambda: comm.empty(4)) if ctx.rank == 0 else prepare(comm, "push")[0]
        assert re.search("timed out" if on_gpu else r"disagree.*empty\(\)", error_of(comm, call))
        dist.barrier()


@needs_gpu
@on_ranks(2)
def test_a_refusal_on_one_rank_fails_a_replay_over_nccl(ctx):
    with connect(ctx, "nccl") as comm:
        graph, result = capture(after_one_right_call(comm, "push"))
        if ctx.rank == 0:
            with pytest.raises(ValueError, match="op"):
                allreduce(result, op="product", group_name=comm.name)
        graph.replay()
        with pytest.raises(RuntimeError, match="refused"):
            comm.check()
        assert is_poisoned(result)
        del graph
        dist.barrier()


def capture_without_rank_1(ctx):
    with connect(ctx, "nccl", timeout=60) as comm:
        call, _ = prepare(comm, "push")
        if ctx.rank == 0:
            # The capture's end may raise an error of its own.
            with pytest.raises(RuntimeError):
                capture(call)
            with pytest.raises(RuntimeError, match=r"rank 1 (has exited|stopped)"):
                comm.check(wait=False)


@needs_gpu
def test_a_rank_that_leaves_while_nccl_connects_under_capture():
    with Ranks(2) as ranks:
        ranks.run(capture_without_rank_1)
