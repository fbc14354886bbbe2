"""Heaps in pinned host memory. test/cpp has the fallback to them."""

import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mylib
from mylib.testing import on_ranks
from reference import (
    ALGORITHMS,
    DTYPES,
    MIB,
    WORLD_SIZES,
    allreduce,
    assert_same_bits,
    check_call,
    inputs,
    lag,
    needs_gpu,
    ops_for,
    random,
    reduce,
)
from test_failures import expect_failure
from test_graphs import capture
from test_layouts import check_layouts

pytestmark = needs_gpu


def connect(**options):
    return mylib.init(name="host", transport="host", **options)


@on_ranks(*WORLD_SIZES)
def test_every_dtype_op_and_algorithm(ctx):
    with connect() as comm:
        for dtype, shape in itertools.product(DTYPES, [(3, 43), (19, 4000)]):
            xs, bias = inputs(ctx, shape, dtype), random(shape[-1:], dtype, 77)
            for op, algorithm in itertools.product(ops_for(dtype), ALGORITHMS):
                check_call(ctx, xs, bias, op=op, algorithm=algorithm, group_name="host")
        for count, algorithm in itertools.product([0, 1, 1023, 1025], ALGORITHMS):
            xs = inputs(ctx, (count,), torch.bfloat16)
            check_call(ctx, xs, algorithm=algorithm, group_name="host")
        assert comm.stats()["calls"]["nccl"] == 0


@on_ranks(3)
def test_large_messages_stay_on_it_unless_max_bytes_is_given(ctx):
    with connect() as comm:
        x = comm.empty(9 * MIB, torch.float32)
        plan = comm.explain(x)
        assert (plan.route, plan.algorithm, x.device) == ("custom", "two_shot", ctx.device)
        assert "host memory" in plan.reason
        layouts = ["reversed", "dense", "offset"]
        check_layouts(ctx, (2100, 2501), torch.float32, layouts, "dense", group_name="host")
        assert comm.stats()["workspace_bytes"] <= 128 * MIB
    with connect(max_bytes=MIB) as comm:
        assert comm.explain(x).route == "nccl"
        check_call(ctx, inputs(ctx, (MIB,), torch.int32), group_name="host")


@on_ranks(2, 8)
def test_replays_with_changing_inputs_until_close(ctx):
    static = torch.zeros(600_000, device="cuda")
    counts = [100, 600_000, 8, 8, 50_000]
    with connect():
        graph, results = capture(lambda: [allreduce(static[:n], group_name="host") for n in counts])
        for turn in range(10):
            xs = inputs(ctx, static.shape, seed=turn)
            static.copy_(xs[ctx.rank])
            lag(ctx, turn % 3, 0.002)
            graph.replay()
            expected = reduce(xs)
            for result in results:
                assert_same_bits(result, expected[: len(result)], f"turn {turn}")
    graph.replay()
    assert all(result.isnan().all() for result in results)


@on_ranks(3)
def test_ranks_that_disagree_all_raise(ctx):
    x = torch.ones(2_000_000 + 2 * (ctx.rank == 1), device="cuda")
    with connect(timeout=60) as comm:
        expect_failure(comm, x, "disagree.*size=2000002")


@on_ranks(2)
def test_a_rank_that_closes_is_noticed(ctx):
    with connect() as comm:
        if ctx.rank == 0:
            expect_failure(comm, torch.ones(MIB, device="cuda"), "rank 1 .* closed", codec="int8")
    dist.barrier()


@on_ranks(2)
def test_it_needs_one_host(ctx):
    with (
        mock.patch.dict(os.environ, {"MYLIB_HOST_ID": f"host{ctx.rank}"}),
        pytest.raises(RuntimeError, match=r"'host' is not available.*different hosts"),
    ):
        connect()
