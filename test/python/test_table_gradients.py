"""The table operators under autograd and torch.compile. Each rank's output is its own."""

import collections
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from mylib import _table_gradients
from mylib.testing import on_ranks
from reference import inputs
from reference_tables import (
    FORMATS,
    embedding,
    embedding_bag,
    embedding_bags,
    join,
    make_bags,
    make_table,
    on_device,
    pooled,
    seeded,
    shard_of,
    sparse_allreduce,
)

allreduce = on_device(torch.ops.mylib.car_allreduce)
close = functools.partial(assert_close, rtol=1e-4, atol=1e-3)


def leaves(*tensors, device="cpu"):
    """A sparse gradient cannot pass a copy between devices, so its leaf must be on the rank's."""
    return [x.detach().to(device, copy=True).requires_grad_(x.is_floating_point()) for x in tensors]


@on_ranks(3)
def test_embedding(ctx):
    (table,) = leaves(make_table(7, 5)[0])
    indices, grads = torch.randint(7, (4, 6), **seeded(1)), inputs(ctx, (4, 6, 5))
    table[indices].backward(sum(grads))
    shard, begin = shard_of(ctx, table.detach())
    embedding(shard.requires_grad_(), indices, begin, 7).backward(grads[ctx.rank])
    close(shard.grad, shard_of(ctx, table.grad)[0])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        embedding(forward_ad.make_dual(shard, shard.detach()), indices, begin, 7)


@on_ranks(3)
def test_bags_and_their_weights(ctx):
    indices, offsets = make_bags(30, 20)
    grads = inputs(ctx, (30, 8))
    kinds = [*((format, "sum") for format in FORMATS), ("dense", "mean")]
    for (format, mode), padding in itertools.product(kinds, [None, -3]):
        stored, values, options = make_table(20, 8, format)
        shard, begin = shard_of(ctx, stored)
        table, shard, theirs, ours = leaves(
            values, shard, *[torch.randn(len(indices), **seeded(2))] * 2
        )
        theirs, ours = (theirs, ours) if mode == "sum" else (None, None)
        common = {"mode": mode, "padding_idx": padding}
        pooled(table, indices, offsets, theirs, **common).backward(sum(grads))
        result = embedding_bag(
            shard, indices.int(), offsets[:-1].int(), begin, 20, ours, **common, **options
        )
        result.backward(grads[ctx.rank])
        if format == "dense":
            close(shard.grad, shard_of(ctx, table.grad)[0])
        if mode == "sum":
            close(ours.grad, theirs.grad * ((indices >= begin) & (indices < begin + len(shard))))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2, timeout=600)
def test_many_tables_scattered(ctx, compiled):
    rows, dims, formats = [9, 30, 17], [4, 12, 8], ["dense", "tbe4", "dense"]
    made = [
        make_table(*each, seed=i) for i, each in enumerate(zip(rows, dims, formats, strict=True))
    ]
    shards, begins = zip(*(shard_of(ctx, stored) for stored, _, _ in made), strict=True)
    options = {"formats": formats, "embedding_dims": dims, "scatter_world_size": 2}

    def lookup(shards, indices, offsets, weights):
        return 2 * embedding_bags(shards, indices, offsets, begins, rows, weights, **options)

    torch._dynamo.reset()
    function = torch.compile(lookup, fullgraph=True) if compiled else lookup
    for batch in (6, 14):
        bags = [make_bags(batch, count, seed=count) for count in rows]
        indices, offsets = join(bags)
        theirs, ours = leaves(*[torch.randn(len(indices), **seeded(2))] * 2)
        tables, own = leaves(*(values for _, values, _ in made)), leaves(*shards)
        parts = zip(tables, bags, theirs.split([len(bag[0]) for bag in bags]), strict=True)
        expected = 2 * torch.cat([pooled(table, *bag, w) for table, bag, w in parts], 1)
        grads = inputs(ctx, (batch // 2, sum(dims)))
        expected.backward(torch.cat(grads))
        result = function(own, indices, offsets, ours)
        result.backward(grads[ctx.rank])
        close(result, expected.chunk(2)[ctx.rank])
        close([own[i].grad for i in (0, 2)], [shard_of(ctx, tables[i].grad)[0] for i in (0, 2)])
        close(allreduce(ours.grad), theirs.grad)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@on_ranks(3)
def test_neighbouring_tables_of_one_width_share_a_backward(ctx, mode, sparse):
    """The fourth table is frozen, the last two are wider, and some shards are empty."""
    rows, dims = [7, 1, 30, 5, 9, 2], [4, 4, 4, 4, 6, 6]
    tables = leaves(*(make_table(*size, seed=size[0])[0] for size in zip(rows, dims, strict=True)))
    shards, begins = zip(*(shard_of(ctx, table.detach()) for table in tables), strict=True)
    own = leaves(*shards, device=ctx.device)
    own[3].requires_grad_(False)
    bags = [make_bags(5, count, seed=count) for count in rows]
    grads = inputs(ctx, (5, sum(dims)))
    parts = [pooled(table, *bag, mode=mode) for table, bag in zip(tables, bags, strict=True)]
    torch.cat(parts, 1).backward(sum(grads))
    result = embedding_bags(own, *join(bags), begins, rows, mode=mode, sparse=sparse)
    result.backward(grads[ctx.rank])
    assert own.pop(3).grad is None
    for shard, table in zip(own, tables[:3] + tables[4:], strict=True):
        assert shard.grad.is_sparse == sparse
        close(shard.grad.to_dense().cpu(), shard_of(ctx, table.grad)[0])


def capturing(is_on):
    """The backward takes the branch for CUDA graphs, on any device."""
    return mock.patch.object(_table_gradients, "is_capturing", return_value=is_on)


@pytest.mark.parametrize("how", ["dense", "sparse", "captured", "compiled"])
@on_ranks(3, timeout=600)
def test_the_weights_of_neighbouring_tables(ctx, how):
    """Tables 3 and 4 are frozen, and some shards are empty."""
    shapes = [
        *((rows, 8, "dense") for rows in (7, 1, 30, 5, 12)),
        *((1 + 4 * i, 8, format) for i, format in enumerate(FORMATS[1:])),
        *((rows, 4, format) for format in ("tbe4", "dense") for rows in (1, 2)),
    ]
    rows, dims, formats = zip(*shapes, strict=True)
    made = [make_table(*shape, seed=i) for i, shape in enumerate(shapes)]
    shards, begins = zip(*(shard_of(ctx, stored) for stored, _, _ in made), strict=True)
    tables, own = leaves(*(values for _, values, _ in made)), leaves(*shards, device=ctx.device)
    own[3:5] = shards[3:5]
    bags = [make_bags(5, count, seed=i) for i, count in enumerate(rows)]
    indices, offsets = join(bags)
    theirs, ours = leaves(*[torch.randn(len(indices), **seeded(2))] * 2)
    grads = inputs(ctx, (5, sum(dims)))
    parts = zip(tables, bags, theirs.split([len(bag[0]) for bag in bags]), strict=True)
    torch.cat([pooled(table, *bag, w) for table, bag, w in parts], 1).backward(sum(grads))

    options = {"formats": formats, "embedding_dims": dims, "sparse": how == "sparse"}

    def lookup(shards, weights):
        return embedding_bags(shards, indices, offsets, begins, rows, weights, **options)

    torch._dynamo.reset()
    function = torch.compile(lookup, fullgraph=True) if how == "compiled" else lookup
    with capturing(how == "captured"):
        function(own, ours).backward(grads[ctx.rank])
    places = zip(bags, begins, shards, strict=True)
    is_own = [(bag[0] >= begin) & (bag[0] < begin + len(shard)) for bag, begin, shard in places]
    close(ours.grad, theirs.grad * torch.cat(is_own))
    for shard, table in zip(own, tables, strict=True):
        if shard.requires_grad:
            assert shard.grad.is_sparse == (how == "sparse")
            close(shard.grad.to_dense().cpu(), shard_of(ctx, table.grad)[0])


def operators_of_backward(ctx, formats, rows=9, sparse=False):
    """Counts the operators of a backward with weights, but not those that torch's own call."""
    count = len(formats)
    shards = leaves(*(make_table(rows, 8, format)[0] for format in formats), device=ctx.device)
    indices, offsets = join([make_bags(5, rows)] * count)
    (weights,) = leaves(torch.ones(len(indices)))
    options = {"formats": formats, "embedding_dims": [8] * count, "sparse": sparse}
    arguments = shards, indices, offsets, [0] * count, [rows] * count, weights
    loss = embedding_bags(*arguments, **options).sum()
    with torch.profiler.profile() as profile:
        torch.autograd.grad(loss, [x for x in (weights, *shards) if x.requires_grad])

    def is_aten(event):
        return event is not None and event.name.startswith("aten::")

    events = [e for e in profile.events() if is_aten(e) and not is_aten(e.cpu_parent)]
    return collections.Counter(e.name.removeprefix("aten::") for e in events)


@on_ranks(1)
def test_only_the_reads_grow_with_the_tables(ctx):
    def growth(formats, **options):
        few, many = (operators_of_backward(ctx, formats * n, **options) for n in (2, 6))
        # In torch 2.11, making a sparse tensor calls `to` on its parts.
        return {name: n for name, n in (many - few).items() if name != "to"}

    assert growth(["dense"]) == {"index": 4}
    assert growth(["dense"], sparse=True) == {"index": 4, "sparse_coo_tensor": 4}
    quantized = growth(FORMATS[1:])
    assert quantized["index"] == 4 * len(FORMATS[1:])
    assert not {"searchsorted", "nonzero", "bincount", "sort", "sum", "new_zeros"} & {*quantized}


@on_ranks(1)
def test_frozen_tables_share_a_backward_whatever_their_size(ctx):
    with mock.patch("mylib._table_autograd._MOST_JOINED_ELEMENTS", 1):
        assert operators_of_backward(ctx, FORMATS[1:])["searchsorted"] == 1


@pytest.mark.parametrize("format", ["dense", "tbe4"])
def test_a_captured_backward_needs_no_data_on_the_host(format):
    """Meta tensors have no data, so a size that depends on it raises an error."""
    shard = make_table(9, 8, format)[0].to("meta")
    indices, offsets = (each.to("meta") for each in join([make_bags(5, 9)] * 3))
    grad, weights = torch.empty(5, 24, device="meta"), torch.empty(len(indices), device="meta")
    tables = _table_gradients.Tables([0] * 3, [9] * 3, [format] * 3)
    with capturing(True), mock.patch.object(torch.Tensor, "new_tensor", side_effect=AssertionError):
        found = _table_gradients._row_gradients(
            grad, [shard, shard[:0], shard], indices, offsets, weights, tables, True
        )
    assert found.values.shape == (len(indices), 8)


@on_ranks(1)
def test_a_backward_needs_little_memory_besides_the_gradients(ctx):
    tables = [torch.zeros(2**15, 64, dtype=torch.bfloat16).requires_grad_() for _ in range(12)]
    indices, offsets = torch.zeros(12, dtype=torch.int64), torch.arange(13)
    result = embedding_bags(tables, indices, offsets, [0] * 12, [2**15] * 12)
    with torch.profiler.profile(profile_memory=True) as profile:
        grads = torch.autograd.grad(result.sum(), tables)
    largest = max(
        max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events()
    )
    assert largest <= 48 * 2**20
    assert all(grad.untyped_storage().nbytes() == grad.nbytes for grad in grads)
    assert all(grad.sum() == 64 for grad in grads)


def test_the_operator_that_cached_backward_graphs_call():
    grad, shard = torch.tensor([[1.0], [10.0]]), torch.ones(2, 1)
    bags = torch.tensor([3, 0, 2, 3]), torch.tensor([0, 2, 4]), None
    found, _ = torch.ops._mylib.bag_gradients(
        grad, shard, *bags, True, False, 2, 4, "dense", None, False
    )
    assert found.tolist() == [[10], [11]]


def test_the_joined_operator_that_cached_backward_graphs_call():
    """They name one format, and ask for the weights' gradient only with one table."""
    joined = torch.ops._mylib.joined_bag_gradients
    grad, shard = torch.tensor([[1.0, 10.0]]), torch.tensor([[2.0], [3.0]])
    indices, offsets, weights = torch.tensor([1, 0, 1]), torch.tensor([0, 1, 3]), torch.ones(3)
    options = "dense", None, False
    found, _ = joined(
        grad, [shard] * 2, indices, offsets, weights, False, True, [0, 0], [2, 2], *options
    )
    assert found.tolist() == [[0], [1], [10], [10]]
    _, found = joined(
        grad[:, 1:], [shard], indices, offsets[1:], weights, True, False, [0], [2], *options
    )
    assert found.tolist() == [0, 20, 30]


def tangle(shard, indices, begin, rank):
    """The ranks use different results."""
    rows = embedding(shard, indices, begin, 20)
    found, sums = sparse_allreduce(indices + rank, rows, 21)
    bags = embedding_bag(shard, indices, torch.arange(2), begin, 20, out_dtype=torch.float64)
    total = allreduce(shard[:1, :3] * 0 + 1)
    again = embedding(shard, indices, begin, 20)
    return (total, again, found) if rank == 0 else (bags, sums * 2)


@on_ranks(2, timeout=600)
def test_compiled_calls_keep_their_order(ctx):
    comm = ctx.comm
    torch._dynamo.reset()
    shard, begin = shard_of(ctx, make_table(20, 8)[0])
    compiled = torch.compile(tangle, fullgraph=True, dynamic=True)
    for count in (5, 11):
        indices = torch.randint(20, (count,), **seeded(count))
        expected = tangle(shard, indices, begin, ctx.rank)
        before = comm.stats()["calls"]["custom"]
        assert_close(compiled(shard, indices, begin, ctx.rank), expected, rtol=0, atol=0)
        assert comm.stats()["calls"]["custom"] - before == 5
