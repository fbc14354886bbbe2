"""CUDA graphs and streams."""

import contextlib
import gc
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mylib
from every_call import connect, is_poisoned, prepare
from mylib.testing import Ranks, on_ranks
from reference import (
    WORLD_SIZES,
    allreduce,
    allreduce_,
    assert_same_bits,
    inputs,
    lag,
    needs_gpu,
    reduce,
)

pytestmark = needs_gpu

# Pushed, pulled in one shot and in two, and over NCCL, whose max is exact.
CALLS = [
    (1001, torch.bfloat16, {}),
    (5000, torch.int32, {}),
    (150_000, torch.float32, {"algorithm": "two_shot"}),
    (3000, torch.int64, {"algorithm": "nccl"}),
    (3000, torch.float32, {"algorithm": "nccl", "op": "max"}),
]


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def count_watchdogs():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text())
    return names.count("car-watchdog\n")


def replay_with_changing_inputs(ctx):
    statics = [
        ctx.comm.empty(count, dtype) if index == 2 else torch.empty(count, dtype=dtype).cuda()
        for index, (count, dtype, _) in enumerate(CALLS)
    ]
    graphs = [
        capture(lambda x=x, options=options: allreduce(x, **options))
        for x, (_, _, options) in zip(statics, CALLS, strict=True)
    ]
    for turn in range(40):
        index = turn * 3 % len(CALLS)
        count, dtype, options = CALLS[index]
        xs = inputs(ctx, (count,), dtype, turn)
        graph, result = graphs[index]
        statics[index].copy_(xs[ctx.rank])
        lag(ctx, turn % 5, 0.002)
        graph.replay()
        if turn % 3 == 0:
            assert_same_bits(allreduce(statics[index]), reduce(xs), f"eager, turn {turn}")
        assert_same_bits(result, reduce(xs, options.get("op", "sum")), f"turn {turn}")
    ctx.comm.check()


@on_ranks(1, *WORLD_SIZES)
def test_replays_mixed_with_eager_calls(ctx):
    replay_with_changing_inputs(ctx)


def test_expandable_segments():
    with Ranks(2, env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"}) as ranks:
        ranks.run(replay_with_changing_inputs)


@on_ranks(*WORLD_SIZES)
def test_a_long_chain_of_dependent_calls(ctx):
    sizes = [8, 4096, 20_000, 50_000, 300_000, 16]
    xs = [x.round() % 7 for x in inputs(ctx, (max(sizes),))]
    mine = xs[ctx.rank].cuda()
    state = torch.zeros_like(mine)

    def chain():
        for turn in range(60):
            part = state[: sizes[turn % 6]]
            if turn % 5 < 2:
                part += mine[: len(part)]
            allreduce_(part, op="max")

    graph, _ = capture(chain)
    for _ in range(100):
        graph.replay()
    expected = torch.zeros(max(sizes))
    for turn in range(60):
        if turn % 5 < 2:
            expected[: sizes[turn % 6]] += 100 * reduce(xs, "max")[: sizes[turn % 6]]
    assert_same_bits(state, expected)


@pytest.mark.parametrize("captured", [False, True])
@on_ranks(2)
def test_calls_on_two_streams_keep_their_order(ctx, captured):
    xs, ys = inputs(ctx, (1000,), seed=1), inputs(ctx, (1000,), seed=2)
    x, y = xs[ctx.rank].cuda(), ys[ctx.rank].cuda()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()

    def calls():
        for stream in (first, second):
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(first):
            lag(ctx, 0, 0.1)
            allreduce_(x)
        with torch.cuda.stream(second):
            allreduce_(y)
        for stream in (first, second):
            torch.cuda.current_stream().wait_stream(stream)

    if captured:
        graph, _ = capture(calls)
        graph.replay()
    else:
        calls()
    assert_same_bits(x, reduce(xs))
    assert_same_bits(y, reduce(ys))


@on_ranks(1, 2)
def test_a_replay_after_close_is_a_failed_call(ctx):
    comm = mylib.init(name="stale")
    xs = [comm.empty(count, dtype).fill_(1) for count, dtype, _ in CALLS]
    calls = [(x, options) for x, (_, _, options) in zip(xs, CALLS, strict=True)]
    calls += [(xs[0], {"codec": "int8", "algorithm": shots}) for shots in ("one_shot", "two_shot")]
    graph, results = capture(
        lambda: [allreduce(x, group_name="stale", **options) for x, options in calls]
    )
    graph.replay()
    assert (results[0] == ctx.world_size).all()
    comm.close()
    with mylib.init(name="stale"):
        graph.replay()
        for result in results:
            assert result.isnan().all() if result.is_floating_point() else (result == 0).all()
        assert (allreduce(xs[0], group_name="stale") == ctx.world_size).all()


@on_ranks(2, 3)
def test_a_graph_of_sums_and_norms_outlives_the_workspace(ctx):
    comm, graph = connect(ctx), torch.cuda.CUDAGraph()
    kinds = ["push", "pull", "push_two_shot", "two_shot", "chunks", "norm", "norm_two_shot"]
    calls, expected = zip(*(prepare(comm, kind) for kind in [*kinds, "staged_norm"]), strict=True)
    bias = torch.ones(8, device="cuda")
    with torch.cuda.graph(graph):
        results = [call() for call in calls]
        biased = allreduce(bias, bias, group_name=comm.name)
    graph.replay()
    assert all(map(torch.equal, results, expected))
    assert (biased == ctx.world_size + 1).all()

    watchdogs = count_watchdogs()
    dist.barrier()
    comm.close()
    assert count_watchdogs() == watchdogs - 1
    # The workspace is unmapped in the background. A kernel that touched it would then fault.
    time.sleep(1)
    dist.barrier()
    for _ in range(2):
        graph.replay()
        assert all(map(is_poisoned, [*results, biased]))


@on_ranks(2)
def test_closing_ends_a_replay_that_waits_on_another_stream(ctx):
    comm, side = connect(ctx), torch.cuda.Stream()
    call, _ = prepare(comm, "two_shot")
    graph, result = capture(call)
    if ctx.rank == 0:
        with torch.cuda.stream(side):
            result.fill_(1)
            graph.replay()
            graph.replay()
        time.sleep(0.1)
        comm.close()
        side.synchronize()
        assert is_poisoned(result)
    dist.barrier()


@on_ranks(2)
def test_a_refusal_on_one_rank_fails_the_next_replay(ctx):
    comm = mylib.init(name="refused")
    x = torch.ones(100, device="cuda")
    graph, result = capture(lambda: allreduce(x, group_name="refused"))
    if ctx.rank == 0:
        with pytest.raises(ValueError, match="op"):
            allreduce(x, op="product", group_name="refused")
    graph.replay()
    with pytest.raises(RuntimeError, match="refused"):
        comm.check()
    assert result.isnan().all()


@on_ranks(2)
def test_memory_goes_with_the_last_graph(ctx):
    def free_bytes():
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(1)
        dist.barrier()
        return torch.cuda.mem_get_info()[0]

    def round_trip():
        with mylib.init(name="brief") as comm:
            x = comm.empty(2**22, torch.int32).fill_(1)
            graph, result = capture(lambda: allreduce(x, algorithm="two_shot", group_name="brief"))
            graph.replay()
            assert (result == 2).all()
            return comm.stats()["workspace_bytes"]

    workspace = round_trip()
    before = free_bytes()
    for _ in range(3):
        round_trip()
    assert before - free_bytes() < workspace
