"""Communicator.memory_pool: ordinary tensors that peers read in place."""

import gc
import itertools

import pytest
import torch

import mylib
from every_call import connect
from mylib.testing import Ranks, on_ranks
from reference import MIB, allreduce, allreduce_, assert_same_bits, inputs, lag, needs_gpu, reduce


def segments_of(pool):
    return [range(s["address"], s["address"] + s["total_size"]) for s in pool.snapshot()]


def is_from(pool, tensor):
    return any(tensor.data_ptr() in segment for segment in segments_of(pool))


@pytest.mark.parametrize("nbytes", [0, -1, 1.5, None, 2**63])
@on_ranks(2)
def test_a_bad_size_is_refused(ctx, nbytes):
    with pytest.raises(ValueError, match="nbytes"):
        ctx.comm.memory_pool(nbytes)
    assert allreduce(torch.ones(1, device=ctx.device)).item() == 2


@on_ranks(2)
def test_the_cpu_has_no_pool(ctx):
    with mylib.init(device="cpu", name="on the CPU") as comm:
        with pytest.raises(ValueError, match="needs a CUDA communicator"):
            comm.memory_pool(MIB)
        assert allreduce(torch.ones(1), group_name=comm.name).item() == 2


@on_ranks(2)
def test_an_output_that_cannot_be_allocated_raises_torchs_error(ctx):
    with pytest.raises(torch.OutOfMemoryError, match="out of memory for the output"):
        allreduce(torch.ones(1, device=ctx.device).expand(2**46))
    assert allreduce(torch.ones(1, device=ctx.device)).item() == 2


@needs_gpu
@on_ranks(2)
def test_sizes_that_differ_are_refused(ctx):
    with pytest.raises(ValueError, match="disagree on the size"):
        ctx.comm.memory_pool([MIB, 100 * MIB][ctx.rank])
    assert allreduce(torch.ones(1, device="cuda")).item() == 2


@needs_gpu
@pytest.mark.parametrize("route", ["default", "host", "nccl"])
@on_ranks(3)
def test_ranks_may_differ_in_where_an_input_comes_from(ctx, route):
    with connect(ctx, route) as comm:
        pool, others = comm.memory_pool(64 * MIB), []
        for turn, (count, algorithm) in enumerate(
            itertools.product([1000, 300_000, 300_001, MIB], ["one_shot", "two_shot"])
        ):
            xs = inputs(ctx, (count,), torch.int32, turn)
            x = xs[ctx.rank].cuda()
            if (turn + 1) >> ctx.rank & 1:
                with torch.cuda.use_mem_pool(pool):
                    others.append(torch.empty(1000 * (1 + ctx.rank), device="cuda"))
                    x = x.clone()
                assert is_from(pool, x)
            lag(ctx, turn % 3, 0.002)
            assert_same_bits(allreduce(x, algorithm=algorithm, group_name=comm.name), reduce(xs))
            allreduce_(x, algorithm=algorithm, group_name=comm.name)
            assert_same_bits(x, reduce(xs))


@needs_gpu
@on_ranks(2)
def test_a_full_pool_raises_torchs_error_and_takes_memory_back(ctx):
    pool = ctx.comm.memory_pool(40 * MIB)
    with torch.cuda.use_mem_pool(pool):
        halves = [torch.ones(5 * MIB, device="cuda") for _ in range(2)]
        small = torch.ones(8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(5 * MIB, device="cuda")
        with pytest.raises(torch.OutOfMemoryError, match="out of memory for the output"):
            allreduce(halves[0])
        del halves[0]
        halves.append(torch.full((5 * MIB,), 2.0, device="cuda"))
    assert sum(map(len, segments_of(pool))) == 42 * MIB
    assert [allreduce(x, algorithm="two_shot").unique().item() for x in (*halves, small)] == [
        2,
        4,
        2,
    ]


def replay_in_a_pool(ctx):
    pool, graph = ctx.comm.memory_pool(16 * MIB), torch.cuda.CUDAGraph()
    x = torch.zeros(MIB // 2, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph, pool=pool.id):
        doubled = 2 * x
        result = allreduce(allreduce(doubled) + 1)
    assert is_from(pool, doubled)
    for turn in range(4):
        if turn == 2:
            del pool, doubled
            gc.collect()
            torch.cuda.empty_cache()
        xs = inputs(ctx, x.shape, x.dtype, turn)
        x.copy_(xs[ctx.rank])
        lag(ctx, turn % 2)
        graph.replay()
        assert_same_bits(result, 2 * (2 * reduce(xs) + 1))


@needs_gpu
@on_ranks(2)
def test_a_graph_allocates_from_a_pool_and_outlives_it(ctx):
    replay_in_a_pool(ctx)


@needs_gpu
def test_a_pool_beside_expandable_segments():
    with Ranks(2, env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"}) as ranks:
        ranks.run(replay_in_a_pool)


@needs_gpu
@on_ranks(2)
def test_tensors_outlive_their_pool_and_communicator_and_pools_come_back(ctx):
    with connect(ctx) as comm:
        for turn in range(70):
            with torch.cuda.use_mem_pool(pool := comm.memory_pool(1)):
                x = torch.full((1000,), turn, device="cuda")
            del pool
            torch.cuda.empty_cache()
    assert (allreduce(x) == 2 * 69).all()
