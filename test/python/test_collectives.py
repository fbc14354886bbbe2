"""Reduce-scatter, allgather, all-to-all and broadcast."""

import functools
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mylib
import reference_codec
from every_call import error_of
from mylib.testing import on_ranks
from reference import (
    DTYPES,
    FLOATS,
    MOVED_DTYPES,
    any_bits,
    assert_same_bits,
    assert_same_bytes,
    calls_of,
    inputs,
    ops_for,
    random,
    reduce,
)
from reference_codec import CODECS
from test_layouts import LAYOUTS, stored_as

ops = torch.ops.mylib
reducescatter, allgather, alltoall = ops.car_reducescatter, ops.car_allgather, ops.car_alltoall
broadcast_ = ops.car_broadcast_


def test_schemas():
    assert [str(op.default._schema) for op in (reducescatter, allgather, alltoall, broadcast_)] == [
        "mylib::car_reducescatter(Tensor input, int world_size, *, int dim=0, "
        'SymInt[]? splits=None, str op="sum", str codec="none", SymInt? output_size=None, '
        'str group_name="") -> Tensor',
        "mylib::car_allgather(Tensor input, int world_size, *, int dim=0, SymInt[]? splits=None, "
        'str codec="none", str group_name="") -> Tensor',
        "mylib::car_alltoall(Tensor input, SymInt[]? output_splits=None, "
        'SymInt[]? input_splits=None, *, str codec="none", str group_name="") -> Tensor',
        'mylib::car_broadcast_(Tensor(a!) tensor, int root, *, str group_name="") -> ()',
    ]


def as_sent(x, codec):
    """In the type that it is summed in."""
    if codec == "none":
        return x
    return reference_codec.round_trip(x, codec).to(torch.promote_types(x.dtype, torch.float32))


def check_all(
    ctx, shape, dim, splits, dtype, layout="dense", op="sum", codec="none", group_name=""
):
    """`shape[dim]` is replaced. One split stands for even ones."""
    world_size, rank = ctx.world_size, ctx.rank
    sizes, splits = (splits * world_size, None) if len(splits) == 1 else (splits, splits)
    whole = [*shape]
    whole[dim] = sum(sizes)
    parts = [x.split(sizes, dim) for x in inputs(ctx, whole, dtype)]
    options = {"dim": dim, "splits": splits, "codec": codec, "group_name": group_name}
    label = f"{whole} {dtype} {layout} {op} {options}"
    stored = functools.partial(stored_as, layout, device=ctx.device)

    expected = reduce([as_sent(own[rank], codec) for own in parts], op).to(dtype)
    result = reducescatter(stored(torch.cat(parts[rank], dim)), world_size, op=op, **options)
    assert_same_bits(result, expected, label)

    expected = torch.cat([as_sent(own[i], codec) for i, own in enumerate(parts)], dim).to(dtype)
    result = allgather(stored(parts[rank][rank]), world_size, **options)
    assert result.is_contiguous()
    assert_same_bits(result, expected, label)

    rows = [[part.movedim(dim, 0) for part in own] for own in parts]
    expected = torch.cat([as_sent(own[rank], codec) for own in rows]).to(dtype)
    received = splits and [splits[rank]] * world_size
    result = alltoall(
        stored(torch.cat(rows[rank])), received, splits, codec=codec, group_name=group_name
    )
    assert_same_bits(result, expected, label)


@on_ranks(1, 2, 3, 4)
def test_every_dtype_op_and_codec(ctx):
    uneven = [3, 0, 7, 1][: ctx.world_size]
    layouts = itertools.islice(itertools.cycle(LAYOUTS), ctx.rank, None)
    for dtype, (dim, splits) in itertools.product(DTYPES, [(0, [4]), (-1, uneven)]):
        for op in ops_for(dtype):
            check_all(ctx, [1, 5, 9], dim, splits, dtype, next(layouts), op)
        for codec, op in zip(CODECS * (dtype in FLOATS), itertools.cycle(["sum", "avg"])):
            check_all(ctx, [1, 5, 9], dim, splits, dtype, next(layouts), op, codec)


@on_ranks(3)
def test_any_shape_dim_splits_and_layout(ctx):
    @settings(max_examples=60, derandomize=True, database=None, deadline=None, phases=["generate"])
    @given(
        shape=st.lists(st.sampled_from([0, 1, 2, 3, 33]), min_size=1, max_size=3),
        dim=st.integers(0, 5),
        splits=st.lists(st.integers(0, 9), min_size=3, max_size=3),
        even=st.booleans(),
        layouts=st.permutations(LAYOUTS),
        codec=st.sampled_from(["none", "none", "int6"]),
    )
    def check(shape, dim, splits, even, layouts, codec):
        dim = dim % (2 * len(shape)) - len(shape)
        check_all(
            ctx,
            shape,
            dim,
            splits[:1] if even else splits,
            torch.bfloat16,
            layouts[ctx.rank],
            "sum",
            codec,
        )

    check()


@on_ranks(3)
def test_parts_that_take_several_rounds(ctx):
    for codec, dtype in [("none", torch.float64), ("int4", torch.float16)]:
        check_all(ctx, [7, 1, 101], 1, [300, 0, 62], dtype, LAYOUTS[ctx.rank], "sum", codec)
    expected = random((300_001,), seed=1)
    x = stored_as(LAYOUTS[ctx.rank], random((300_001,), seed=ctx.rank), ctx.device)
    broadcast_(x, 1)
    assert_same_bits(x, expected)


@on_ranks(3)
def test_every_dtype_moves_as_in_torch_distributed(ctx):
    sent, received = (
        [(a + 2 * b) % 4 for a, b in pairs]
        for pairs in ([(ctx.rank, i) for i in range(3)], [(i, ctx.rank) for i in range(3)])
    )
    for dtype in MOVED_DTYPES:
        x = any_bits((4, sum(sent)), dtype, ctx.rank).T
        raw = x.contiguous().view(torch.uint8).clone()
        x = x.to(ctx.device)
        expected = raw.new_empty(sum(received), raw.shape[1])
        dist.all_to_all_single(expected, raw, received, sent)
        assert_same_bytes(alltoall(x, received, sent), expected.view(dtype))
        each = [torch.empty_like(raw[:2]) for _ in range(3)]
        dist.all_gather(each, raw[:2])
        assert_same_bytes(allgather(x[:2], 3, dim=-1), torch.cat(each, 1).view(dtype))
        broadcast_(x[:2], 2)
        assert_same_bytes(x[:2], each[2].view(dtype))
        assert_same_bytes(x[2:], raw[2:].view(dtype))


@on_ranks(2)
def test_channels_last_and_lazy_views_on_one_rank(ctx):
    xs = [torch.arange(16.0, device=ctx.device).view(2, 2, 2, 2) + 100 * rank for rank in range(2)]
    x = xs[1] if ctx.rank else xs[0].contiguous(memory_format=torch.channels_last)
    assert torch.equal(allgather(x, 2, dim=1), torch.cat(xs, 1))
    assert torch.equal(reducescatter(x, 2, dim=1), sum(xs).chunk(2, 1)[ctx.rank])
    assert torch.equal(alltoall(x), torch.stack([each[ctx.rank] for each in xs]))
    broadcast_(x, 0)
    assert torch.equal(x, xs[0])
    z = torch.tensor([1 + 2j], device=ctx.device)
    assert allgather(z if ctx.rank else z.conj(), 2).tolist() == [1 - 2j, 1 + 2j]
    assert allgather(torch.tensor([ctx.rank], device=ctx.device).expand(2), 2).tolist() == [
        0,
        0,
        1,
        1,
    ]


@on_ranks(4)
def test_sums_are_in_rank_order_and_a_root_is_within_its_group(ctx):
    terms = torch.tensor([1e8, 1, -1e8, 1], device=ctx.device)
    assert reducescatter(terms[ctx.rank].expand(4), 4).item() == 1
    group = dist.new_group([1, 3])
    if ctx.rank in (1, 3):
        with mylib.init(group, device=ctx.device, name="odd"):
            x = torch.tensor(ctx.rank, device=ctx.device)
            broadcast_(x, 1, group_name="odd")
            assert x.item() == 3
            with pytest.raises(ValueError, match="root must be a rank within the group"):
                broadcast_(x, 3, group_name="odd")


@on_ranks(2)
def test_bad_arguments_leave_it_usable(ctx):
    x = torch.ones(4, 3, device=ctx.device)
    for message, op, arguments, options in [
        *(
            (message, op, (x, 2), options)
            for op in (reducescatter, allgather)
            for message, options in [
                ("dim", {"dim": 2}),
                ("dim", {"dim": -3}),
                ("splits", {"splits": [1, 2]}),
                ("splits", {"splits": [4]}),
                ("splits", {"splits": [5, -1]}),
                ("splits", {"splits": [2**62, 2**62]}),
                ("codec", {"codec": "int3"}),
            ]
        ),
        ("splits", allgather, (x, 2), {"splits": [2**40] * 2}),
        ("output_splits", alltoall, (x, [2**50, 1, 1]), {}),
        ("quantized", allgather, (torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), 2), {}),
        ("world_size is 3", reducescatter, (x, 3), {}),
        ("world_size is 0", allgather, (x, 0), {}),
        ("pass splits", reducescatter, (x, 2), {"dim": 1}),
        ("output_size", reducescatter, (x, 2), {"output_size": 3}),
        ("input has a dtype", reducescatter, (x.bool(), 2), {}),
        ("op 'avg'", reducescatter, (x.int(), 2), {"op": "avg"}),
        ("dim", allgather, (x[0, 0], 2), {}),
        ("dim", allgather, (x.short(), 2), {"dim": 2}),
        ("codec", allgather, (x.short(), 2), {"codec": "int8"}),
        ("input is not a dense", allgather, (x.to_sparse(), 2), {}),
        ("input", alltoall, (x[0, 0],), {}),
        ("pass input_splits", alltoall, (x[0],), {}),
        ("input_splits", alltoall, (x, [2, 2], [2, 3]), {}),
        ("output_splits", alltoall, (x, [2, -2], [2, 2]), {}),
        ("for this rank itself", alltoall, (x, [1, 1], [2, 2]), {}),
        ("root", broadcast_, (x, -1), {}),
        ("root", broadcast_, (x, 2**32), {}),
        ("share memory", broadcast_, (x[:1].expand(2, 3), 0), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments, **options)
    assert torch.equal(reducescatter(x, 2), 2 * x[:2])


@on_ranks(3)
def test_ranks_that_disagree(ctx):
    odd = ctx.rank == 1
    x = torch.ones(6, 6, device=ctx.device)
    sizes = (
        "" if ctx.device.type == "cuda" else "rank 0 has 12 elements for rank 1, which expects 18"
    )
    for message, op, arguments, options in [
        ("called reducescatter", reducescatter, (x, 3), {"dim": int(odd)}),
        ("called reducescatter", reducescatter, (x, 3), {"splits": [1, 2 + odd, 3 - odd]}),
        ("called allgather", allgather, (x[: 2 + odd], 3), {}),
        ("called allgather", allgather, (x.to(torch.int8 if odd else torch.uint8), 3), {}),
        ("called alltoall", alltoall, (x, [2, 2, 2] if odd else None), {}),
        (f"splits: {sizes}", alltoall, (x, [2 + odd, 2, 2]), {}),
        ("root=1", broadcast_, (x, int(odd)), {}),
    ]:
        with mylib.init(device=ctx.device, name="doomed") as comm:
            call = functools.partial(op, *arguments, **options, group_name="doomed")
            assert re.search(f"disagree.*{message}", error_of(comm, call))
            dist.barrier()


SPLITS = [1, 3]


def chain(x, rank):
    part = reducescatter(x.sin(), 2, dim=-1, splits=SPLITS, op="avg")
    y = allgather(part * part, 2, dim=1, splits=SPLITS) * x
    y = alltoall(y, [1 + rank] * 2, [1, 2]).sum(0) * x
    y = reducescatter(y, 2, dim=1) * x[:, :2]
    broadcast_(y, 1)
    return allgather(y.cos(), 2)


def chain_in_one_process(xs):
    mean = sum(x.sin() for x in xs) / 2
    ys = [mean * mean * x for x in xs]
    ys = [sum(y.split([1, 2])[rank].sum(0) for y in ys) * x for rank, x in enumerate(xs)]
    return (sum(ys)[:, 2:] * xs[1][:, :2]).cos().repeat(2, 1)


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@on_ranks(2, timeout=600)
def test_gradients_are_those_of_the_sum_of_all_losses(ctx, backend):
    before = calls_of(ctx.comm)
    torch._dynamo.reset()
    function = torch.compile(chain, fullgraph=True, backend=backend) if backend else chain
    xs = [x.tanh().to(ctx.device).requires_grad_() for x in inputs(ctx, (3, 4), torch.float64)]
    grads = [grad.to(ctx.device) for grad in inputs(ctx, (6, 2), torch.float64, seed=1)]
    result, expected = function(xs[ctx.rank], ctx.rank), chain_in_one_process(xs)
    assert_close(result, expected)
    assert_close(
        torch.autograd.grad(result, xs[ctx.rank], grads[ctx.rank]),
        torch.autograd.grad(expected, xs[ctx.rank], sum(grads)),
    )
    assert calls_of(ctx.comm) - before == 12


@on_ranks(2)
def test_gradients_of_special_calls(ctx):
    z = torch.ones(1, dtype=torch.complex64, device=ctx.device, requires_grad=True)
    (grad,) = torch.autograd.grad(allgather(z, 2, dim=-1), z, z.new_tensor([1j, 2]))
    assert grad.item() == [2j, 4][ctx.rank]
    x = torch.ones(2 + 2 * ctx.rank, device=ctx.device, requires_grad=True)
    (grad,) = torch.autograd.grad(alltoall(x, [1, 2]), x, x.new_tensor([0, 1, 2]) + 10 * ctx.rank)
    assert grad.tolist() == [[0, 10], [1, 2, 11, 12]][ctx.rank]
    with pytest.raises(RuntimeError, match="no gradient for op='max'"):
        reducescatter(x[:2], 2, op="max").sum().backward()
    version = (plain := x.new_ones(1))._version
    broadcast_(plain, 0)
    assert plain._version > version


@on_ranks(2, timeout=600)
def test_one_compiled_graph_serves_all_sizes_and_drops_no_call(ctx):
    before = calls_of(ctx.comm)

    def gather_twice(x):
        alltoall(x)
        broadcast_(x.clone(), 0)
        return reducescatter(allgather(x, 2, dim=1), 2)

    torch._dynamo.reset()
    compiled = torch.compile(gather_twice, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(4, 3), (10, 7)]:
            xs = [x.to(ctx.device) for x in inputs(ctx, shape)]
            assert torch.equal(compiled(xs[ctx.rank]), 2 * torch.cat(xs, 1).chunk(2)[ctx.rank])
    assert calls_of(ctx.comm) - before == 8
