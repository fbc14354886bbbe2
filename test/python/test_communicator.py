"""Set-up, names, groups and lifetime."""

import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mylib
from mylib.testing import Ranks, on_ranks
from reference import MIB, allreduce, assert_same_bits, check_call, inputs, reduce


@on_ranks(4)
def test_what_it_says_of_itself(ctx):
    comm = ctx.comm
    assert (comm.rank, comm.world_size, comm.device) == (ctx.rank, 4, ctx.device)
    assert comm.name == dist.group.WORLD.group_name
    small, large = (torch.ones(count, device=ctx.device) for count in (256, MIB))
    plans = [comm.explain(small), comm.explain(large), comm.explain(small, algorithm="two_shot")]
    assert [(plan.route, plan.algorithm, plan.wire_bytes) for plan in plans] == [
        ("custom", "one_shot", 3 * 1024),
        ("custom", "two_shot", 6 * MIB),
        ("custom", "two_shot", 1536),
    ]
    assert all(plan.reason for plan in plans)
    before = comm.stats()
    allreduce(small)
    after = comm.stats()
    assert after["calls"]["custom"] - before["calls"]["custom"] == 1
    assert after["bytes"]["custom"] - before["bytes"]["custom"] == 1024
    assert after["workspace_bytes"] == before["workspace_bytes"] > 0


@on_ranks(4)
def test_groups_are_independent(ctx):
    members = [[0, 2], [1, 3]]
    groups = [dist.new_group(ranks) for ranks in members]
    with pytest.raises(ValueError, match="group"):
        mylib.init(groups[1 - ctx.rank % 2], device=ctx.device)
    with mylib.init(groups[ctx.rank % 2], device=ctx.device, timeout=timedelta(minutes=1)) as pair:
        assert (pair.rank, pair.world_size) == (ctx.rank // 2, 2)
        for turn in range(5):
            xs = inputs(ctx, (1000,), seed=turn)
            x = xs[ctx.rank].to(ctx.device)
            in_pair, in_world = allreduce(x, group_name=pair.name), allreduce(x)
            assert_same_bits(in_pair, reduce([xs[rank] for rank in members[ctx.rank % 2]]))
            assert_same_bits(in_world, reduce(xs))


@on_ranks(2)
def test_a_bare_store_and_the_default_name(ctx, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 2)
    arguments = {"device": ctx.device, "store": store, "rank": ctx.rank, "world_size": 2}
    with pytest.raises(ValueError, match="name '' is in use"):
        mylib.init(**arguments)
    ctx.comm.close()
    with mylib.init(device=ctx.device, name="world") as world:
        check_call(ctx, inputs(ctx, (10,)))
        with mylib.init(**arguments) as bare:
            check_call(ctx, inputs(ctx, (10,)))
            assert bare.name == ""
            assert [comm.stats()["calls"]["custom"] for comm in (world, bare)] == [2, 2]


@pytest.mark.slow
def test_more_ranks_than_the_gpu_kernels_serve():
    with Ranks(11, placement="cpu") as ranks:
        ranks.run(sum_many_sizes)


def sum_many_sizes(ctx):
    for count in (1, 1000, 400_001):
        check_call(ctx, inputs(ctx, (count,)))


@on_ranks(2)
def test_a_cpu_group_across_hosts_is_pointed_to_gloo(ctx):
    with (
        mock.patch.dict(os.environ, {"MYLIB_HOST_ID": f"host{ctx.rank}"}),
        pytest.raises(RuntimeError, match=r"different hosts.*gloo"),
    ):
        mylib.init(device="cpu", name="far")


@on_ranks(2)
def test_nothing_is_left_behind(ctx):
    def footprint():
        with open("/proc/self/maps") as maps:
            heaps = maps.read().count("mylib-car")
        return (
            heaps,
            len(os.listdir("/proc/self/fd")),
            dict(os.environ),
            torch.get_rng_state().tolist(),
        )

    before = footprint()
    for _ in range(20):
        with mylib.init(device="cpu", name="brief") as comm:
            assert (allreduce(comm.empty(9, torch.int32).fill_(1), group_name="brief") == 2).all()
    after = footprint()
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert after[2:] == before[2:]


SCRIPT = """
import os, sys, torch, mylib
assert not torch.cuda.is_initialized() and "torch._inductor.lowering" not in sys.modules
mylib.init(device="cpu", store=torch.distributed.HashStore(), rank=0, world_size=1)
if (child := os.fork()) == 0:
    try:
        torch.ops.mylib.car_allreduce(torch.ones(1))
    except RuntimeError as error:
        print(error)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
print(torch.ops.mylib.car_allreduce(torch.ones(1)))
"""


def test_import_fork_and_exit_without_close():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "forked child" in done.stdout
    assert "tensor([1.])" in done.stdout
