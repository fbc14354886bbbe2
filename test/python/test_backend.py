"""What each of torch.distributed's calls gives on the "car" backend."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed import ReduceOp

import mylib
import reference
import reference_codec
from groups import group_of, operators_run, profiled_group
from mylib.testing import on_ranks
from reference import assert_same_bytes, inputs

OPS = {"sum": ReduceOp.SUM, "avg": ReduceOp.AVG, "max": ReduceOp.MAX, "min": ReduceOp.MIN}
both_ways = pytest.mark.parametrize("async_op", [False, True], ids=["sync", "async"])


def own(ctx, xs):
    return xs[ctx.rank].to(ctx.device, copy=True)


def finish(work):
    if work is not None:
        assert work.wait()


def check(actual, expected):
    assert_same_bytes(actual.cpu(), expected)


@both_ways
@on_ranks(1, 3)
def test_allreduce_gives_the_operators_bits(ctx, async_op):
    with profiled_group(ctx) as (group, names):
        for dtype in reference.DTYPES:
            for op in reference.ops_for(dtype):
                xs = inputs(ctx, (5, 7), dtype)
                x = own(ctx, xs).t()
                finish(dist.all_reduce(x, OPS[op], group, async_op))
                check(x.t(), reference.reduce(xs, op))
        xs = inputs(ctx, (9,), torch.complex64.to_real())
        x = torch.complex(own(ctx, xs), -own(ctx, xs))
        finish(dist.all_reduce(x, group=group, async_op=async_op))
        check(x.imag, -reference.reduce(xs))
        x = own(ctx, xs)
        finish(dist.all_reduce(x, dist._make_nccl_premul_sum(0.3), group, async_op))
        check(x, reference.reduce([x * 0.3 for x in xs]))
    assert names == {"mylib::car_allreduce_"}


@both_ways
@on_ranks(3)
def test_the_moves(ctx, async_op):
    size, rank = ctx.world_size, ctx.rank
    xs = inputs(ctx, (2 * size, 3), torch.bfloat16)
    x, total = own(ctx, xs), reference.reduce(xs)
    uneven = [0, 1, 2 * size - 1]
    with profiled_group(ctx) as (group, names):
        how = {"group": group, "async_op": async_op}
        for joined in (torch.cat(xs), torch.stack(xs)):
            output = torch.empty_like(joined, device=ctx.device)
            finish(dist.all_gather_into_tensor(output, x, **how))
            check(output, joined)
        outputs = [x.new_empty(3, rows).t() for rows in uneven]
        finish(dist.all_gather(outputs, x[: uneven[rank]], **how))
        for other, output in enumerate(outputs):
            check(output, xs[other][: uneven[other]])

        output = x.new_empty(2, 3)
        finish(dist.reduce_scatter_tensor(output, x, **how))
        check(output, total.chunk(size)[rank])
        output = x.new_empty(uneven[rank], 3)
        finish(dist.reduce_scatter(output, list(x.split(uneven)), **how))
        check(output, total.split(uneven)[rank])

        output = torch.empty_like(x)
        finish(dist.all_to_all_single(output, x, **how))
        check(output, torch.cat([other.chunk(size)[rank] for other in xs]))
        expected = torch.cat([other.split(uneven)[rank] for other in xs])
        output = torch.empty_like(expected, device=ctx.device)
        finish(dist.all_to_all_single(output, x, [uneven[rank]] * size, uneven, **how))
        check(output, expected)
        outputs = [x.new_empty(uneven[rank], 3) for _ in xs]
        finish(dist.all_to_all(outputs, list(x.split(uneven)), **how))
        check(torch.cat(outputs), expected)

        flags = x > 0
        finish(dist.broadcast(flags, 1, **how))
        check(flags, xs[1] > 0)
        finish(dist.barrier(**how))
    moves = ("allgather", "reducescatter", "alltoall", "broadcast_")
    assert names - {"mylib::car_allreduce_"} == {f"mylib::car_{move}" for move in moves}


@on_ranks(2)
def test_a_rank_may_gather_into_the_tensor_that_holds_its_part(ctx):
    xs = inputs(ctx, (6,))
    with group_of("car") as group:
        whole = torch.zeros(2, 6, device=ctx.device)
        whole[ctx.rank] = xs[ctx.rank]
        dist.all_gather_into_tensor(whole, whole[ctx.rank], group)
        check(whole, torch.stack(xs))
        dist.reduce_scatter_tensor(whole[ctx.rank], whole, group=group)
        check(whole[ctx.rank], 2 * xs[ctx.rank])


@on_ranks(2)
def test_functional_and_coalesced_collectives(ctx):
    xs, counts = inputs(ctx, (4, 2)), inputs(ctx, (2,), torch.int64)
    x, count = own(ctx, xs), own(ctx, counts)
    totals = [reference.reduce(xs), reference.reduce(counts)]
    with profiled_group(ctx) as (group, names):
        check(funcol.all_reduce(x, "avg", group) + 0, reference.reduce(xs, "avg"))
        check(funcol.all_gather_tensor(x, 1, group) + 0, torch.cat(xs, 1))
        check(funcol.reduce_scatter_tensor(x, "sum", 0, group) + 0, totals[0].chunk(2)[ctx.rank])
        check(funcol.broadcast(x, 1, group) + 0, xs[1])
        swapped = torch.cat([other.chunk(2)[ctx.rank] for other in xs])
        check(funcol.all_to_all_single(x, None, None, group) + 0, swapped)
        results = funcol.all_reduce_coalesced([x, count], "sum", group)
        for result, total in zip(results, totals, strict=True):
            check(result + 0, total)
        for device in (None, ctx.device):
            tensors = [x.clone(), count.clone()]
            with dist._coalescing_manager(group, device, async_ops=True) as manager:
                for tensor in tensors:
                    dist.all_reduce(tensor, group=group)
            manager.wait()
            for tensor, total in zip(tensors, totals, strict=True):
                check(tensor, total)
        by_rank = [[torch.empty_like(x), torch.empty_like(x[0])] for _ in xs]
        dist.all_gather_coalesced(by_rank, [x, x[0]], group)
        for (whole, row), other in zip(by_rank, xs, strict=True):
            check(whole, other)
            check(row, other[0])
    assert all(name.startswith("mylib::") for name in names), names


@on_ranks(2)
def test_the_short_forms_of_the_groups_methods(ctx):
    xs = inputs(ctx, (4,))
    with profiled_group(ctx) as (group, names):
        group.allreduce(x := own(ctx, xs), ReduceOp.MAX).wait()
        check(x, reference.reduce(xs, "max"))
        (result,) = group.allreduce([own(ctx, xs)]).get_future().wait()
        check(result, reference.reduce(xs))
        group.broadcast(x := own(ctx, xs), 1).wait()
        check(x, xs[1])
        group._allgather_base(whole := x.new_empty(8), own(ctx, xs)).wait()
        check(whole, torch.cat(xs))
        group.barrier().wait()
        assert (group.name(), dist.get_backend(group)) == ("car", "car")
    assert all(name.startswith("mylib::") for name in names), names


@both_ways
@on_ranks(2)
def test_calls_leave_autograd_alone(ctx, async_op):
    with group_of("car") as group:
        weight = torch.full((3,), 1.0 + ctx.rank, device=ctx.device, requires_grad=True)
        finish(dist.broadcast(weight, 1, group, async_op))
        saved = weight.exp()
        finish(dist.all_reduce(saved.detach(), ReduceOp.MAX, group, async_op))
        saved.sum().backward()
        torch.testing.assert_close(weight.grad, torch.full_like(weight, 2.0).exp())
        with torch.inference_mode():
            output = torch.empty(6, device=ctx.device)
            work = dist.all_gather_into_tensor(output, weight, group, async_op)
        finish(work)
        check(output, torch.full((6,), 2.0))


@on_ranks(2)
def test_sparse_tensors(ctx):
    xs = [x * (x > 0.5) for x in inputs(ctx, (5, 4, 3))]
    with profiled_group(ctx) as (group, names):
        for sparse_dims in (1, 2):
            x = own(ctx, xs).to_sparse(sparse_dims)
            dist.all_reduce(x, group=group, async_op=True).wait()
            assert torch.equal(x.to_dense().cpu(), xs[0] + xs[1])
    assert "mylib::car_sparse_allreduce" in names


@both_ways
@on_ranks(3)
def test_what_we_lack_falls_back(ctx, async_op):
    rank = ctx.rank
    x = torch.tensor([rank + 2], device=ctx.device)
    with group_of("car") as group:
        how = {"group": group, "async_op": async_op}
        with operators_run() as names:
            finish(dist.all_reduce(product := x.clone(), ReduceOp.PRODUCT, **how))
            finish(dist.all_reduce(small := x.to(torch.uint8), **how))
            finish(dist.reduce(total := x.clone(), 1, **how))
            parts = [torch.empty_like(x) for _ in range(3)] if rank == 2 else None
            finish(dist.gather(x, parts, 2, **how))
            finish(dist.scatter(back := torch.empty_like(x), parts, 2, **how))
        assert (product.item(), small.item(), back.item()) == (24, 9, rank + 2)
        assert rank != 1 or total.item() == 9
        assert not any(name.startswith("mylib::") for name in names)
        objects = [None] * 3
        dist.all_gather_object(objects, {"rank": rank}, group)
        assert objects == [{"rank": other} for other in range(3)]


@on_ranks(3)
def test_messages(ctx):
    after, before = (ctx.rank + 1) % 3, (ctx.rank - 1) % 3
    xs = inputs(ctx, (2**20,))
    x = own(ctx, xs)
    with group_of("car") as group:
        dist.all_reduce(x[:1].clone(), group=group)
        got = torch.empty_like(x)
        batch = [
            dist.P2POp(dist.isend, x, after, group),
            dist.P2POp(dist.irecv, got, before, group),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        check(got, xs[before])
        if ctx.rank == 0:
            dist.send(x, 2, group)
        elif ctx.rank == 2:
            assert dist.recv(got, 0, group) == 0
            check(got, xs[0])
        dist.barrier(group)


@on_ranks(2)
def test_batches_of_cpu_messages_do_not_wait_for_each_other(ctx):
    x, got, peer = torch.tensor([ctx.rank]), torch.tensor([-1]), 1 - ctx.rank
    with group_of("car", timeout=20) as group:
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, got, peer, group)])
        works += dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer, group)])
        for work in works:
            work.wait()
        assert got.item() == peer


@on_ranks(2)
def test_lists_keep_their_dtype_under_autocast(ctx):
    xs = inputs(ctx, (2, 3), torch.float16)
    with group_of("car") as group, torch.autocast(ctx.device.type, torch.bfloat16):
        x = own(ctx, xs)
        dist.reduce_scatter(output := x.new_empty(3), list(x), group=group)
    check(output, reference.reduce(xs)[ctx.rank])


@on_ranks(3)
def test_a_subgroup_counts_its_own_ranks(ctx):
    with group_of("car", [1, 2]) as group:
        if ctx.rank > 0:
            dist.broadcast(x := torch.tensor([ctx.rank], device=ctx.device), 2, group)
            assert x.item() == 2
            # The group's own name is still free.
            with mylib.init(group, device=ctx.device) as comm:
                assert torch.ops.mylib.car_allreduce(x, group_name=comm.name).item() == 4


@on_ranks(2)
def test_the_codec_is_for_floating_sums_alone(ctx):
    xs, counts = inputs(ctx, (128,)), inputs(ctx, (3,), torch.int32)
    with group_of("car", codec="int4", deterministic=True) as group:
        dist.all_reduce(x := own(ctx, xs), ReduceOp.AVG, group)
        check(x, reference_codec.reduce(xs, "int4", "avg"))
        dist.reduce_scatter_tensor(part := x.new_empty(64), own(ctx, xs), group=group)
        decoded = [reference_codec.round_trip(x, "int4") for x in xs]
        check(part, reference.reduce(decoded).chunk(2)[ctx.rank])
        dist.all_reduce(x := own(ctx, xs), ReduceOp.MAX, group)
        check(x, reference.reduce(xs, "max"))
        dist.all_reduce(count := own(ctx, counts), group=group)
        check(count, reference.reduce(counts))
        dist.all_gather_into_tensor(whole := x.new_empty(256), own(ctx, xs), group)
        check(whole, torch.cat(xs))
        with pytest.warns(UserWarning, match="reduce goes to gloo or NCCL, without the group's"):
            dist.reduce(own(ctx, xs), 0, group=group)


@on_ranks(2)
def test_cpu_ranks_on_two_hosts_fall_back(ctx):
    os.environ["MYLIB_HOST_ID"] = f"host-{ctx.rank}"
    with group_of("car") as plain, group_of("car", codec="int8") as lossy:
        del os.environ["MYLIB_HOST_ID"]
        dist.all_reduce(x := torch.ones(3), group=plain, async_op=True).wait()
        dist.all_gather_into_tensor(whole := torch.empty(6), x, plain)
        dist.barrier(plain)
        with pytest.warns(UserWarning, match="since its CPU ranks do not all share memory"):
            dist.all_reduce(whole, group=lossy)
        assert whole.tolist() == [4] * 6


@on_ranks(2)
def test_bad_arguments(ctx):
    x = torch.ones(4, device=ctx.device)
    with group_of("car") as group:
        for message, call in {
            "input must have 3 elements": lambda: dist.all_gather_into_tensor(
                x.new_empty(6), x, group
            ),
            "output has 7 elements": lambda: dist.all_gather_into_tensor(x.new_empty(7), x, group),
            "output must have 2 tensors": lambda: dist.all_gather([x.clone()], x, group),
            "must be torch.float64": lambda: dist.reduce_scatter_tensor(
                x[:2].double(), x, group=group
            ),
            "whose first size 2 ranks can't share": lambda: dist.all_to_all_single(
                x.new_empty(3, 2), x.new_empty(3, 2), group=group
            ),
            "input_split_sizes": lambda: dist.all_to_all_single(
                x.clone(), x, [2, 2], [1, 2], group
            ),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
        dist.all_reduce(x, group=group)
        assert x.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="destroyed"):
        group.allreduce([x])
    with pytest.raises(ValueError, match=r"pg_options must be a mylib\.BackendOptions"):
        dist.new_group(backend="car", pg_options={"codec": "int8"})


@pytest.mark.parametrize(
    ("name", "value"),
    [("codec", "int3"), ("timeout", 0), ("deterministic", 1), ("max_bytes", -1), ("transport", "")],
)
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=name):
        mylib.BackendOptions(**{name: value})


def test_the_default_backends_stay():
    assert [dist.get_default_backend_for_device(kind) for kind in ("cpu", "cuda")] == [
        "gloo",
        "nccl",
    ]
