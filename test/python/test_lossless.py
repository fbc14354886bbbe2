"""The lossless codec gives the bits of none, in every operator and on every route."""

import functools

import pytest
import torch
import torch.distributed as dist

import mylib
from every_call import connect, error_of
from mylib.testing import on_ranks
from reference import (
    DTYPES,
    MIB,
    allreduce,
    any_bits,
    assert_same_bits,
    check_call,
    inputs,
    needs_gpu,
    ops_for,
    random,
    reduce,
)
from reference_tables import ops

LOSSLESS = {"codec": "lossless"}
PACKING_ROUTES = [pytest.param(route, marks=needs_gpu) for route in ("host", "in_turns")]


def kinds_of_data(count, rank):
    """Between them, they have no raw blocks, a few, runs of them, and nothing else."""
    normal = torch.randn(count, generator=torch.Generator().manual_seed(rank))
    bits = any_bits((count,), torch.bfloat16, rank)
    places = torch.arange(count)
    yield torch.zeros(count).bfloat16() * (-1) ** rank
    yield normal.bfloat16()
    yield normal.where(normal > 1, 0).bfloat16()
    yield (normal * 2.0**-130).bfloat16()
    yield normal.bfloat16().where(places % 997 != rank, bits)
    yield normal.bfloat16().where(places // 5000 % 3 != 0, bits)
    yield bits


@pytest.mark.parametrize("route", ["default", *PACKING_ROUTES])
@on_ranks(3, 4)
def test_any_bfloat16_data(ctx, route):
    with connect(ctx, route) as comm:
        options = LOSSLESS | {"algorithm": "two_shot", "group_name": comm.name}
        for count in (1, 1025, 700_001):
            for xs in zip(*(kinds_of_data(count, r) for r in range(ctx.world_size)), strict=True):
                check_call(ctx, xs, **options)
        check_call(ctx, xs, random((count,), torch.bfloat16, 77), op="max", **options)
        plan = comm.explain(xs[0].to(ctx.device), **LOSSLESS)
        is_slow = route != "default" or "over PCIe" in comm.hardware
        assert ("packed without loss" in plan.reason) == is_slow


@pytest.mark.parametrize("route", PACKING_ROUTES)
@on_ranks(3)
def test_whole_chunks_that_stay_raw(ctx, route):
    xs = [any_bits((8 * MIB + 33,), torch.bfloat16, rank) for rank in range(3)]
    with connect(ctx, route, max_bytes=64 * MIB) as comm:
        result = allreduce(xs[ctx.rank].cuda(), **LOSSLESS, group_name=comm.name)
        assert_same_bits(result, reduce(xs))


@pytest.mark.parametrize("route", ["default", pytest.param("host", marks=needs_gpu)])
@on_ranks(2)
def test_it_is_accepted_wherever_none_is(ctx, route):
    with connect(ctx, route) as comm:
        name = {"group_name": comm.name}
        for dtype in DTYPES:
            for op in ops_for(dtype):
                check_call(ctx, inputs(ctx, (3, 257), dtype), op=op, **LOSSLESS, **name)
        generator = torch.Generator().manual_seed(ctx.rank)
        x = torch.randn(64, 512, generator=generator).to(ctx.device, torch.bfloat16)
        indices = torch.arange(64, device=ctx.device)
        for call, arguments in [
            (ops.car_allgather, (x, 2)),
            (ops.car_allgather, (x > 0, 2)),
            (ops.car_reducescatter, (x, 2)),
            (ops.car_alltoall, (x,)),
            (ops.car_alltoall, (x, [32, 32])),
            (ops.car_allreduce_rmsnorm, (x, None, torch.ones_like(x[0]), 1e-5)),
            (ops.car_linear, (x, x)),
            (ops.car_embedding_bag, (x, 2 * indices, indices[::8], 64 * ctx.rank, 128)),
            (ops.car_sparse_allreduce, (indices + 9 * ctx.rank, x, 100)),
        ]:
            results = [call(*arguments, codec=codec, **name) for codec in ("lossless", "none")]
            torch.testing.assert_close(*results, rtol=0, atol=0)


@on_ranks(2)
def test_ranks_must_agree_on_it(ctx):
    x = torch.ones(100, dtype=torch.bfloat16, device=ctx.device)
    for call, arguments in [(ops.car_allreduce, (x,)), (ops.car_allgather, (x, 2))]:
        with connect(ctx, timeout=30) as comm:
            options = {"codec": ["none", "lossless"][ctx.rank], "group_name": comm.name}
            error = error_of(comm, functools.partial(call, *arguments, **options))
            assert "disagree" in error
            assert "codec=lossless" in error
            dist.barrier()


@on_ranks(2)
def test_layers_and_the_backend_take_it(ctx):
    torch.manual_seed(0)
    x = inputs(ctx, (3, 4))[ctx.rank].to(ctx.device)
    layer = mylib.nn.RowParallelLinear(8, 4, device=ctx.device, **LOSSLESS)
    packed = layer(x)
    layer.codec = "none"
    assert_same_bits(packed.detach(), layer(x).detach())
    group = dist.new_group(backend="car", pg_options=mylib.BackendOptions(**LOSSLESS))
    dist.all_reduce(x, group=group)
    assert_same_bits(x, reduce(inputs(ctx, (3, 4))))
    dist.destroy_process_group(group)


def test_it_has_no_stored_form():
    for device in ("cpu", "meta"):
        with pytest.raises(ValueError, match="codec 'lossless' is not supported"):
            ops.car_encode(torch.ones(4, device=device), "lossless")
