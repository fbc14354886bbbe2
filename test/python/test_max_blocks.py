"""A call leaves the GPU to others: `max_blocks`, and waiting with one block in the background."""

import json
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mylib
from every_call import KINDS, connect, error_of, prepare
from mylib.testing import on_ranks
from reference import MIB, allreduce, assert_same_bits, inputs, lag, needs_gpu, reduce

# These words are in the names of all kernels that wait for peers with a whole grid.
WAITING = ("ShotKernel", "MovesKernel", "EmbeddingKernel", "streamedBags", "allToAll", "nccl")


def kernels_of(work):
    """Each kernel's name and number of blocks, in order."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = json.loads(trace.read_text())["traceEvents"]
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    return [(each["name"], torch.Size(each["args"]["grid"]).numel()) for each in kernels]


@pytest.mark.parametrize("max_blocks", [0, -1, 2.0, "4"])
@on_ranks(2)
def test_a_bad_limit_is_refused(ctx, max_blocks):
    with pytest.raises(ValueError, match="max_blocks must be a whole number of at least 1"):
        connect(ctx, max_blocks=max_blocks)
    with pytest.raises(ValueError, match="max_blocks"):
        mylib.BackendOptions(max_blocks=max_blocks)


@pytest.mark.parametrize("other", [8, None])
@on_ranks(2)
def test_limits_that_differ_are_refused(ctx, other):
    with pytest.raises(ValueError, match="ranks disagree on max_blocks: rank 0 has 4"):
        connect(ctx, max_blocks=[4, other][ctx.rank])
    with connect(ctx, max_blocks=2**40) as comm:
        call, expected = prepare(comm, "push")
        assert torch.equal(call(), expected)


@pytest.mark.parametrize("max_blocks", [1, 3])
@on_ranks(2, 3)
def test_every_call_gives_its_result_within_a_limit(ctx, max_blocks):
    with connect(ctx, max_blocks=max_blocks) as comm:
        for kind in KINDS:
            if ctx.device.type == "cuda" or "chunks" not in kind:
                call, expected = prepare(comm, kind)
                assert torch.equal(call(), expected), kind
        nothing = torch.empty(0, device=ctx.device)
        assert allreduce(nothing, group_name=comm.name).shape == (0,)
        comm.check()


@needs_gpu
@pytest.mark.parametrize(("route", "max_blocks"), [("default", 1), ("host", 2), ("nccl", 1)])
@on_ranks(2)
def test_no_waiting_kernel_has_more_blocks(ctx, route, max_blocks):
    with connect(ctx, route, max_blocks=max_blocks) as comm:
        kinds = ["push", "two_shot", "streamed", "bags", "norm_two_shot", "push_gather"]
        calls = [prepare(comm, kind) for kind in kinds]
        for call, expected in calls:
            assert torch.equal(call(), expected)
        kernels = kernels_of(lambda: [call() for call, _ in calls])
    grids = [blocks for name, blocks in kernels if any(word in name for word in WAITING)]
    assert len(grids) >= len(calls)
    assert max(grids) == max_blocks


@needs_gpu
@on_ranks(2)
def test_an_asynchronous_call_of_the_backend_waits_with_one_block_and_keeps_its_limit(ctx):
    group = dist.new_group(backend="car", pg_options=mylib.BackendOptions(max_blocks=5))
    x = torch.ones(MIB, device="cuda")
    dist.all_reduce(x, group=group)
    kernels = kernels_of(lambda: dist.all_reduce(x, group=group, async_op=True).wait())
    assert [("awaitPeers" in name, blocks) for name, blocks in kernels] == [(True, 1), (False, 5)]
    assert len(kernels_of(lambda: dist.all_reduce(x, group=group))) == 1
    assert (x == 8).all()
    dist.destroy_process_group(group)


@needs_gpu
@pytest.mark.parametrize("route", ["default", "host"])
@on_ranks(3)
def test_ranks_may_differ_in_whether_they_are_in_the_background(ctx, route):
    side = torch.cuda.Stream(priority=-1)
    kinds = ["two_shot", "norm_two_shot", "scatter_chunks", "push", "bag_chunks", "linear_chunks"]
    with connect(ctx, route, max_bytes=2**30) as comm:
        for turn, kind in enumerate(kinds * 3):
            call, expected = prepare(comm, kind)
            torch.cuda.synchronize()
            with torch.cuda.stream(side if turn >> ctx.rank & 1 else torch.cuda.default_stream()):
                lag(ctx, turn % 4, 0.003)
                assert torch.equal(call(), expected), (turn, kind)
        comm.check()


@needs_gpu
@on_ranks(2)
def test_a_captured_call_waits_in_the_background_on_a_stream_of_high_priority(ctx):
    xs = inputs(ctx, (MIB // 4,))
    x, graph = xs[ctx.rank].cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(priority=-ctx.rank)):
        result = allreduce(x)
    for late in range(3):
        result.zero_()
        lag(ctx, late)
        graph.replay()
        assert_same_bits(result, reduce(xs))
    assert len(kernels_of(graph.replay)) == 1 + ctx.rank


@needs_gpu
@on_ranks(2)
def test_a_wait_in_the_background_has_the_deadline(ctx):
    with connect(ctx, timeout=1) as comm, torch.cuda.stream(torch.cuda.Stream()):
        if ctx.rank == 0:
            began = time.monotonic()
            error = error_of(comm, prepare(comm, "two_shot")[0])
            assert "timed out" in error
            assert "rank 1" in error
            assert time.monotonic() - began > 1
        dist.barrier()


@needs_gpu
@on_ranks(2)
def test_a_mismatch_in_the_background_is_an_error(ctx):
    with connect(ctx) as comm, torch.cuda.stream(torch.cuda.Stream()):
        error = error_of(comm, prepare(comm, ["two_shot", "push"][ctx.rank])[0])
        dist.barrier()
    assert "200000" in error
    assert "1000" in error


@needs_gpu
@on_ranks(3)
def test_a_timeout_names_the_late_rank_and_not_one_that_waits_in_the_background(ctx):
    stream = torch.cuda.Stream() if ctx.rank == 0 else torch.cuda.default_stream()
    with connect(ctx, timeout=1) as comm, torch.cuda.stream(stream):
        if ctx.rank < 2:
            call, _ = prepare(comm, "two_shot")
            time.sleep(0.3 * (ctx.rank == 0))
            assert "waiting for rank 2" in error_of(comm, call)
        dist.barrier()
