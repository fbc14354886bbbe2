"""The NCCL route."""

import itertools
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mylib
from every_call import connect, has_nccl_windows
from mylib import _tuning
from mylib.testing import on_ranks
from reference import (
    DTYPES,
    KIB,
    MIB,
    WORLD_SIZES,
    allreduce,
    allreduce_,
    assert_same_bits,
    assert_within_rounding,
    check_call,
    inputs,
    needs_gpu,
    ops_for,
    random,
    reduce,
)
from test_layouts import LAYOUTS, check_layouts

pytestmark = needs_gpu


@on_ranks(*WORLD_SIZES)
def test_either_side_of_max_bytes(ctx):
    with mylib.init(name="split", max_bytes=16 * KIB) as comm:
        for dtype, step in itertools.product(DTYPES, (0, 1)):
            count = 16 * KIB // dtype.itemsize + step
            xs = inputs(ctx, (count,), dtype)
            x = xs[ctx.rank].cuda()
            assert comm.explain(x).route == ["custom", "nccl"][step]
            for op, bias in itertools.product(ops_for(dtype), [None, random((count,), dtype, 77)]):
                result = allreduce(
                    x, bias if bias is None else bias.cuda(), op=op, group_name="split"
                )
                assert_within_rounding(result, xs, op, bias)
        assert comm.stats()["calls"] == {"custom": 44, "nccl": 44}
        for layout in LAYOUTS:
            layouts = [layout, "dense", "reversed"]
            check_layouts(ctx, (3, 50, 101), torch.int32, layouts, layout, group_name="split")


@on_ranks(*WORLD_SIZES)
def test_deterministic_keeps_the_bits(ctx):
    with (
        mylib.init(name="exact", max_bytes=KIB, deterministic=True) as comm,
        mylib.init(name="exact", device="cpu"),
    ):
        for dtype, shape in itertools.product(DTYPES, [(3, 301), (70, 4001)]):
            xs = inputs(ctx, shape, dtype)
            x = xs[ctx.rank]
            assert comm.explain(x.cuda()).route == "nccl"
            check_call(
                ctx, xs, random(shape[-1:], dtype, 77), op=ops_for(dtype)[-1], group_name="exact"
            )
            assert_same_bits(
                allreduce(x.cuda(), group_name="exact"), allreduce(x, group_name="exact")
            )
        layouts = ["reversed", "offset", "dense"]
        check_layouts(ctx, (3, 50, 101), torch.float16, layouts, "stepped", group_name="exact")
        if ctx.world_size <= 3:
            check_call(ctx, inputs(ctx, (900, 5120)), random((5120,), seed=77), group_name="exact")


@on_ranks(2)
def test_the_default_threshold_and_a_large_strided_message(ctx):
    by_generation = {8: 8, 9: 64}.get(torch.cuda.get_device_capability()[0], 128)
    limit = 8 * MIB if "over PCIe" in ctx.comm.hardware else by_generation * MIB
    x = torch.empty(limit // 4 + 1, device="cuda")
    assert [ctx.comm.explain(t).route for t in (x[:-1], x)] == ["custom", "nccl"]
    assert ctx.comm.explain(x[:1], algorithm="nccl").algorithm == "nccl"
    check_layouts(ctx, (2100, 1101), torch.int64, ["reversed", "dense"], "dense", algorithm="nccl")
    check_call(ctx, inputs(ctx, (0,)), algorithm="nccl")


@on_ranks(3)
def test_max_keeps_nan(ctx):
    x = torch.zeros(3, device="cuda")
    x[ctx.rank] = torch.nan
    assert allreduce(x, op="max", algorithm="nccl").isnan().all()


@pytest.mark.parametrize("cause", ["hosts", "transport"])
@on_ranks(3)
def test_without_peer_memory(ctx, cause):
    hosts = {"MYLIB_HOST_ID": f"host{ctx.rank // 2}"} if cause == "hosts" else {}
    with mock.patch.dict(os.environ, hosts):
        comm = mylib.init(name="far", transport="auto" if hosts else "nccl")
        if hosts:
            with pytest.raises(RuntimeError, match=r"p2p.*different hosts"):
                mylib.init(name="near", transport="p2p")
    xs = inputs(ctx, (1001,))
    x = comm.empty(1001, torch.float32).copy_(xs[ctx.rank])
    plan = comm.explain(x)
    assert plan.route == "nccl"
    assert cause in plan.reason
    assert_within_rounding(allreduce(x, group_name="far"), xs)
    for algorithm in ("one_shot", "two_shot"):
        check_call(ctx, xs, algorithm=algorithm, group_name="far")
    assert comm.stats()["calls"] == {"custom": 0, "nccl": 5}


@on_ranks(2)
def test_mylib_check_compares_calls_across_hosts(ctx):
    with mock.patch.dict(os.environ, {"MYLIB_HOST_ID": f"host{ctx.rank}", "MYLIB_CHECK": "1"}):
        comm = mylib.init(name="far", timeout=60)
    x = torch.ones(100, device="cuda", dtype=[torch.float16, torch.bfloat16][ctx.rank])

    def call():
        allreduce_(x, group_name="far")
        comm.check()

    with pytest.raises(RuntimeError, match=r"disagree.*dtype=bfloat16"):
        call()
    assert x.isnan().all()
    dist.barrier()


@on_ranks(2)
def test_beside_torchs_own_nccl(ctx):
    group = dist.new_group(backend="nccl")
    for turn in range(3):
        xs = inputs(ctx, (5000,), torch.int32, turn)
        ours, theirs = xs[ctx.rank].cuda(), xs[ctx.rank].cuda()
        allreduce_(ours, algorithm="nccl")
        dist.all_reduce(theirs, group=group)
        assert_same_bits(ours, reduce(xs))
        assert_same_bits(theirs, reduce(xs))
    dist.destroy_process_group(group)
    # torch maps its own copy even if another has been preloaded.
    copies = set(re.findall(r"\S*/libnccl\.so\S*", Path("/proc/self/maps").read_text()))
    assert len(copies) == 1 + ("libnccl" in os.environ.get("LD_PRELOAD", "")), copies


@on_ranks(2, 4)
def test_sums_through_a_symmetric_window(ctx):
    with connect(ctx, "nccl_window") as comm:
        name = {"group_name": comm.name}
        for dtype, count in itertools.product(DTYPES, (0, 1, 1001, 300_000)):
            xs, bias = inputs(ctx, (count,), dtype), random((count,), dtype, 77)
            x = xs[ctx.rank].cuda()
            is_served = count > 0 and dtype.is_floating_point and dtype != torch.float64
            assert ("window" in comm.explain(x).reason) == is_served
            assert_within_rounding(allreduce(x, bias.cuda(), **name), xs, "sum", bias)
        # This is more than the window holds. Its sums are exact in any order.
        whole = (torch.arange(4200 * 4100, device="cuda") % 1021).float().view(4200, 4100)
        for x in (whole.clone(), whole.T.contiguous().T if ctx.rank else whole.clone()):
            allreduce_(x.mul_(ctx.rank + 1), **name)
            assert torch.equal(x, whole * sum(range(ctx.world_size + 1)))


@on_ranks(2)
def test_a_window_never_serves_a_deterministic_group(ctx):
    with mylib.init(name="exact", max_bytes=0, nccl_window=True, deterministic=True) as comm:
        xs = inputs(ctx, (5000,))
        assert "window" not in comm.explain(xs[0].cuda()).reason
        check_call(ctx, xs, group_name="exact")


@on_ranks(2)
def test_a_missing_window_is_an_error_only_if_the_user_asked_for_it(ctx):
    if has_nccl_windows():
        pytest.skip("needs an NCCL before 2.29.7")
    with pytest.raises(RuntimeError, match=r"nccl_window is not available.*needs NCCL 2\.29\.7"):
        mylib.init(name="window", nccl_window=True)
    with mylib.init(name="window", tuning=_tuning.Tuning("cuda", "", [], 0, True)) as comm:
        xs = inputs(ctx, (5000,))
        assert comm.explain(xs[0].cuda()).route == "nccl"
        assert_within_rounding(allreduce(xs[ctx.rank].cuda(), group_name="window"), xs)
