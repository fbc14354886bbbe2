"""Memory, descriptors and threads: none leaks, none grows with a message, and any may run out."""

import contextlib
import ctypes
import gc
import os
import re
import resource
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mylib
from mylib.testing import Ranks, on_ranks
from reference import KIB, MIB, allreduce, allreduce_, assert_same_bits, inputs, reduce


def kib_of(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def footprint(ctx):
    on_gpu = ctx.device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        # GPU memory is freed in the background.
        time.sleep(1)
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    return {
        "resident": kib_of("VmRSS") * KIB,
        "anonymous": kib_of("RssAnon") * KIB,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "gpu": -torch.cuda.mem_get_info()[0] if on_gpu else 0,
    }


def growth(before, after):
    return {name: after[name] - before[name] for name in before}


def init_capture_close(ctx, with_nccl):
    with mylib.init(device=ctx.device, name="brief") as comm:
        x = comm.empty(2**16, torch.int32).fill_(1)
        if x.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                allreduce_(x, group_name="brief")
                if with_nccl:
                    allreduce_(x, op="max", algorithm="nccl", group_name="brief")
                graph.capture_end()
            graph.replay()
        else:
            allreduce_(x, group_name="brief")
        assert (x == 2).all()


def growth_over_a_hundred_communicators(ctx):
    for turn in range(100):
        init_capture_close(ctx, with_nccl=turn % 5 == 0)
        if turn == 19:
            before = footprint(ctx)
    return growth(before, footprint(ctx))


def test_a_hundred_communicators_leave_nothing():
    # What NCCL's threads have freed would stay resident in their arenas, beyond malloc_trim.
    with Ranks(2, env={"MALLOC_ARENA_MAX": "1"}) as ranks:
        growths = ranks.run(growth_over_a_hundred_communicators, timeout=600)
    grown = {name: max(each[name] for each in growths) for name in growths[0]}
    assert max(grown["descriptors"], grown["threads"]) <= 0, grown
    assert grown["gpu"] < 8 * MIB, grown
    # Torch 2.11 keeps 4 MiB of this for the graphs' memory pools.
    assert grown["resident"] < 12 * MIB, grown


@pytest.mark.slow
@on_ranks(2, timeout=600)
def test_a_million_calls_leave_nothing(ctx):
    if ctx.placement == "time-sliced":
        pytest.skip("each call would take milliseconds")
    with torch.inference_mode():
        x = torch.ones(8, device=ctx.device)
        for turn in range(1_000_000):
            x = allreduce(x, op="avg", codec="none", algorithm="auto", group_name="")
            if turn == 10_000:
                before = footprint(ctx)
    assert growth(before, footprint(ctx))["resident"] < MIB
    assert (x == 1).all()


@on_ranks(2)
def test_a_message_of_ten_workspaces_takes_no_more_memory(ctx):
    workspace = ctx.comm.stats()["workspace_bytes"]
    xs = inputs(ctx, (100_003,))
    x = xs[ctx.rank].to(ctx.device).repeat(10 * workspace // xs[0].nbytes + 1, 1)
    allreduce(x[: len(x) // 5], algorithm="two_shot")
    before = footprint(ctx)
    Path("/proc/self/clear_refs").write_text("5")
    allreduce_(x, algorithm="two_shot")
    ctx.comm.check()
    assert kib_of("VmHWM") * KIB - before["resident"] < MIB
    assert growth(before, footprint(ctx))["gpu"] < 8 * MIB
    assert ctx.comm.stats()["workspace_bytes"] == workspace
    assert_same_bits(x, reduce(xs).to(ctx.device).expand_as(x))


@contextlib.contextmanager
def with_descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, limits[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(1))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


@on_ranks(3)
def test_set_up_ends_alike_on_all_ranks_when_one_has_no_descriptors(ctx):
    # Unlike a file store, it needs none.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if ctx.rank == 0 else None
    port = [store.port if store else None]
    dist.broadcast_object_list(port)
    store = store or dist.TCPStore("127.0.0.1", port[0])
    members = {"store": store, "rank": ctx.rank, "world_size": 3}
    outcomes = []
    for left in range(8):
        try:
            with with_descriptors_left(left) if ctx.rank == 1 else contextlib.nullcontext():
                comm = mylib.init(device="cpu", name="few", timeout=30, **members)
        except RuntimeError as error:
            outcome = str(error)
        else:
            with comm:
                outcome = allreduce(torch.tensor([2**ctx.rank]), group_name="few").item()
        everyone = [None] * 3
        dist.all_gather_object(everyone, outcome)
        assert everyone == [7] * 3 or all("Too many open files" in str(e) for e in everyone), (
            everyone
        )
        outcomes.append(outcome == 7)
    assert (outcomes[0], outcomes[-1]) == (False, True)
