"""The exchanges between ranks that have batches of their own, and the owners of their tables."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional

import mylib
from every_call import connect
from mylib.testing import on_ranks
from reference import FLOATS, assert_same_bits, needs_gpu, random
from reference_batches import Job, weight_of
from reference_codec import round_trip
from reference_tables import values_of
from test_experts import to
from test_graphs import capture
from test_layouts import LAYOUTS

jagged = torch.ops.mylib.car_jagged_alltoall
pooled = torch.ops.mylib.car_pooled_alltoall
lookup = torch.ops.mylib.car_pooled_lookup


def send(job, given, capacity=None, **options):
    capacity = job.capacity if capacity is None else capacity
    return jagged(*given, *job.placement, capacity=capacity, **job.of_rows | options)


def check_jagged(ctx, seeds, **group):
    for seed in seeds:
        job = Job.of(ctx.world_size, seed)
        lengths, indices, weights = job.given(ctx.rank)
        dtype, spare = [torch.int64, torch.int32][seed % 3 % 2], seed % 4
        weights = None if seed % 5 == 4 else weights.to(FLOATS[seed % 4])
        given = lengths.to([torch.int32, torch.int64][ctx.rank % 2]), indices.to(dtype), weights
        own = to(ctx.device, given, LAYOUTS[(seed + ctx.rank) % len(LAYOUTS)])
        results = send(job, own, job.capacity + spare, **group)
        offsets, *others = job.received(ctx.rank)
        indices, right = (functional.pad(x, (0, job.capacity + spare - len(x))) for x in others)
        right = torch.empty(0) if weights is None else right.to(weights.dtype)
        for result, expected in zip(
            results, (offsets.to(dtype), indices.to(dtype), right), strict=True
        ):
            assert_same_bits(result, expected, f"seed {seed}")


@on_ranks(1, 2, 3, 8)
def test_each_owner_gets_the_bags_of_its_shards(ctx):
    check_jagged(ctx, range(20))
    ctx.comm.check()


@on_ranks(2)
def test_long_messages_and_rows_beyond_32_bits(ctx):
    count, rows = 1_200_000, 2**40
    indices = [torch.arange(count) * 900_001 + rank for rank in range(2)]
    given = torch.full((count // 1000,), 1000), indices[ctx.rank], None
    offsets, received, _ = jagged(
        *to(ctx.device, given), [count // 1000] * 2, [1], [rows], 2 * count
    )
    assert torch.equal(offsets.cpu(), torch.arange(0, 2 * count * ctx.rank + 1, 1000))
    assert torch.equal(received.cpu(), torch.cat(indices) * ctx.rank)


@on_ranks(3)
def test_a_fault_on_one_rank_is_named_on_all_and_leaves_it_usable(ctx):
    def fail(message, lengths=(1, 1, 0, 2), indices=(0, 1, 2, 6), capacity=6, **options):
        own = (lengths, indices) if ctx.rank == 1 else ((1, 1, 1, 1), (0, 0, 0, 0))
        arguments = *to(ctx.device, map(torch.tensor, own)), None, [2] * 3, [2, 0], [5, 7], capacity
        results = []
        with pytest.raises(IndexError, match=message):
            _ = results.extend(jagged(*arguments, **options)), ctx.comm.check()
        assert not any(result.any() for result in results)
        check_jagged(ctx, [1])

    fail("rank 0 would get 6 indices, but the capacity is 5", capacity=5)
    fail("rank 0 would get 6 indices, but the capacity is 0", capacity=0)
    fail("lengths of rank 1 have -1 at position 1", lengths=(3, -1, 0, 2))
    fail("lengths of rank 1 add up to only 3 of its 4 indices", lengths=(1, 0, 0, 2))
    for padded, long in itertools.product((False, True), (3, 2**62)):
        fail("rank 1 add up to more than its 4", lengths=(long, long, 0, 0), padded=padded)
    fail("indices of rank 1 have 5 at position 1, .* has 5 rows", indices=(0, 5, 2, 6))
    fail("indices of rank 1 have -1 at position 2, .* has 7 rows", indices=(0, 1, -1, 2**40))


@on_ranks(2)
def test_padding_after_the_last_bag_is_ignored(ctx):
    job = Job.of(2, 2, batches=[3, 4])
    lengths, *others = job.given(ctx.rank)
    given = to(ctx.device, [lengths, *(functional.pad(x, (0, 9), value=-7) for x in others)])
    expected = send(job, to(ctx.device, job.given(ctx.rank)))
    assert all(map(torch.equal, send(job, given, padded=True), expected))


def sums_of(job, rank, dtype):
    """An owner's sums, for the samples of all ranks."""
    width = sum(len(shard.columns) for shard in job.owned(rank))
    return random((sum(job.placement[0]), width), dtype, rank)


def delivered(job, sums, rank, codec="none"):
    """From each owner's sums, in differentiable torch."""
    pieces = {}
    for owner, whole in enumerate(sums):
        part = whole.split(job.placement[0])[rank]
        if codec != "none" and part.numel():
            part = round_trip(part, codec).view(part.shape).to(part.dtype)
        shards = job.owned(owner)
        parts = part.split([len(shard.columns) for shard in shards], 1) if shards else ()
        pieces |= {(s.feature, s.columns.start): x for s, x in zip(shards, parts, strict=True)}
    return torch.cat([pieces[key] for key in sorted(pieces)], 1)


def check_pooled(ctx, seeds, **group):
    for seed in seeds:
        job = Job.of(ctx.world_size, seed, "table column")
        if seed % 3 == 0:
            # The result then has the owners' columns side by side.
            job.shards.sort(key=lambda shard: shard.owner)
            for feature, shard in enumerate(job.shards):
                shard.feature, shard.columns = feature, range(len(shard.columns))
        dtype, codec = FLOATS[seed % 4], ["none", "int8", "none", "bf16", "fp8"][seed % 5]
        sums = [sums_of(job, rank, dtype) for rank in range(ctx.world_size)]
        (own,) = to(ctx.device, [sums[ctx.rank]], LAYOUTS[(seed + ctx.rank) % len(LAYOUTS)])
        exchange = functools.partial(pooled, **job.of_columns, **group)
        result = exchange(own, *job.placement, codec=codec)
        assert_same_bits(result, delivered(job, sums, ctx.rank, codec), f"seed {seed}")
        (exact,) = to(ctx.device, [delivered(job, sums, ctx.rank)], LAYOUTS[seed % len(LAYOUTS)])
        assert_same_bits(exchange(exact, *job.placement, reverse=True), sums[ctx.rank])


@on_ranks(1, 2, 3, 8)
def test_pooled_sums_land_in_their_columns_and_go_back(ctx):
    check_pooled(ctx, range(20))


@on_ranks(3)
def test_the_gradient_goes_back_with_its_own_codec(ctx):
    job = Job.of(3, 4, "table column", batches=[2, 5, 3])
    sums = [sums_of(job, rank, torch.float32).requires_grad_() for rank in range(3)]
    results = [delivered(job, sums, rank) for rank in range(3)]
    grads = [random(result.shape, seed=7 + rank) for rank, result in enumerate(results)]
    (right,) = torch.autograd.grad(results, sums[ctx.rank], grads, materialize_grads=True)
    own = sums[ctx.rank].detach().to(ctx.device).requires_grad_()
    for codec, expected in [("none", right), ("bf16", right.bfloat16().float())]:
        result = pooled(own, *job.placement, **job.of_columns, codec="int4", grad_codec=codec)
        (grad,) = torch.autograd.grad(result, own, grads[ctx.rank].to(ctx.device))
        assert_same_bits(grad, expected)


def stored_shard(table, shard, format):
    part = table[shard.rows.start : shard.rows.stop, shard.columns.start : shard.columns.stop]
    return part.clone() if format == "dense" else mylib.quantize_table(part, format)


def look_up(ctx, job, tables, format="dense", weighted=False, **options):
    lengths, *_ = given = to(ctx.device, job.given(ctx.rank))
    group = {"group_name": options.get("group_name", "")}
    offsets, indices, weights = send(job, given, job.capacity + 3, **group)
    shards = [
        stored_shard(tables[s.feature], s, format).to(ctx.device) for s in job.owned(ctx.rank)
    ]
    return lookup(
        *(shards, indices, offsets, *job.placement),
        **job.of_columns | options,
        per_sample_weights=weights if weighted else None,
        lengths=lengths,
        formats=[format] * len(shards),
    )


def check_lookups(ctx, seeds, **group):
    for seed in seeds:
        job = Job.of(ctx.world_size, seed)
        format = ["dense", "fused8", "tbe4", "fused2"][seed % 4]
        generator = torch.Generator().manual_seed(seed)
        # Dense tables have whole numbers, whose sums are exact in any order.
        tables = [torch.randint(-9, 9, size, generator=generator).float() for size in job.sizes]
        modes, weighted = ["sum", "mean", "sum"] * 2, seed % 3 == 1
        result = look_up(ctx, job, tables, format, weighted, modes=modes, **group).cpu()
        for shard in job.shards if format != "dense" else ():
            stored = stored_shard(tables[shard.feature], shard, format)
            rows, columns = (slice(each.start, each.stop) for each in (shard.rows, shard.columns))
            tables[shard.feature][rows, columns] = values_of(stored, format, len(shard.columns))
        right = torch.zeros(job.placement[0][ctx.rank], sum(dim for _, dim in job.sizes))
        parts = right.split([dim for _, dim in job.sizes], 1)
        for table, mode, bags, part in zip(tables, modes, job.bags[ctx.rank], parts, strict=True):
            for bag, row in zip(bags, part, strict=True):
                chosen = torch.tensor(bag, dtype=torch.int64)
                row += (table[chosen] * (weight_of(chosen)[:, None] if weighted else 1)).sum(0)
                row /= max(len(bag), 1) if mode == "mean" else 1
        torch.testing.assert_close(result, right, rtol=0, atol=0 if format == "dense" else 1e-4)


@on_ranks(1, 2, 3, 8)
def test_a_lookup_equals_that_in_whole_tables(ctx):
    check_lookups(ctx, range(12))


@on_ranks(2)
def test_a_lookup_is_encoded_and_then_rounded(ctx):
    job = Job.of(2, 0, "table", batches=[4, 3])
    tables = [random(size, seed=n) for n, size in enumerate(job.sizes)]
    exact = look_up(ctx, job, tables)
    assert_same_bits(look_up(ctx, job, tables, out_dtype=torch.float16), exact.half())
    assert_same_bits(look_up(ctx, job, tables, codec="bf16"), exact.bfloat16().float())


@on_ranks(2)
def test_the_mean_of_a_negative_length_is_nan(ctx):
    lists = to(ctx.device, [torch.zeros(2).long(), torch.arange(3), torch.tensor([-5, 1])])
    table, options = torch.ones(3, 4, device=ctx.device), {"modes": ["mean"] * 2}
    result = lookup([table], *lists[:2], [1, 1], [0, 1], [4, 4], lengths=lists[2], **options)
    assert result.isnan().tolist() == [[True] * 4 + [False] * 4]


def check_bad_lookups(ctx, comm):
    last, ranks = ctx.world_size - 1, range(ctx.world_size)
    for dim, (indices, offsets, message) in itertools.product(
        (4, 3),
        [
            ([3, 0, 0], [0, 1, 2, 3], "indices has 3 at position 0, but that shard has 3 rows"),
            ([0, -1, 0], [0, 2, 2, 3], "indices has -1 at position 1"),
            ([0, 0, 0], [0, 9, 9, 9], "offsets has 9 at position"),
        ],
    ):
        own = (indices, offsets) if ctx.rank == last else ([0, 0, 0], [0, 1, 2, 3])
        table = torch.ones(3, dim, device=ctx.device)
        lists = to(ctx.device, [torch.tensor(own[0]), torch.tensor(own[1][: len(ranks) + 1])])
        arguments = [table], *lists, [1] * len(ranks), list(ranks), [dim] * len(ranks)
        with pytest.raises(IndexError, match=f"on rank {last}, {message}"):
            _ = lookup(*arguments, group_name=comm.name), comm.check()
        check_lookups(ctx, [0], group_name=comm.name)


@on_ranks(1, 2, 3)
def test_a_bad_index_of_a_lookup_is_named_on_all_ranks(ctx):
    check_bad_lookups(ctx, ctx.comm)


@needs_gpu
@pytest.mark.parametrize("route", ["host", "nccl"])
@on_ranks(2, 3, timeout=300)
def test_other_routes_give_the_same_bits(ctx, route):
    with connect(ctx, route) as comm:
        for check in (check_jagged, check_pooled, check_lookups):
            check(ctx, range(5), group_name=comm.name)
        check_bad_lookups(ctx, comm)


@on_ranks(2)
def test_bad_arguments_leave_it_usable(ctx):
    ones = torch.ones(4, dtype=torch.int64, device=ctx.device)
    table = torch.ones(5, 8, device=ctx.device)
    placement = {"batch_sizes": [2, 2], "owners": [0, 1]}
    columns, offsets = {"dims": [8, 8]}, torch.arange(5, device=ctx.device)
    usual = {
        jagged: {"lengths": ones, "indices": ones, "weights": None, "num_rows": [5, 5]}
        | {"capacity": 4},
        pooled: {"input": table[:4]} | columns,
        lookup: {"shards": [table], "indices": ones, "offsets": offsets} | columns,
    }
    for operators, odd, message in [
        (usual, {"batch_sizes": [2, 2, 0]}, "batch_sizes .* each of 2 ranks"),
        (usual, {"batch_sizes": [2, -1]}, "batch_sizes has -1"),
        (usual, {"owners": [0, 2]}, "owners has 2"),
        (usual, {"features": [0]}, "features needs an entry"),
        ([pooled, lookup], {"output_size": 9}, "output_size is 9"),
        ([jagged], {"num_offsets": 9}, "num_offsets is 9"),
        ([lookup], {"per_sample_weights": ones}, "per_sample_weights is int64"),
        ([jagged], {"capacity": -1}, "capacity"),
        ([jagged], {"lengths": ones[:3]}, "lengths has 3 entries"),
        ([jagged], {"indices": table[0]}, "indices"),
        ([jagged], {"weights": table[0]}, "weights is float32"),
        ([jagged], {"num_rows": [5]}, "num_rows needs an entry"),
        ([jagged], {"features": [1, 1]}, "features lacks 0"),
        ([jagged], {"row_counts": [5, 4]}, "num_rows is 5 for feature 1, whose shards have 4"),
        ([jagged], {"row_offsets": [0, 1], "row_counts": [5, 4]}, "feature 1 leave a gap at 0"),
        ([pooled, lookup], {"dims": [8]}, "dims need an entry"),
        ([pooled, lookup], {"features": [0, 0], "column_offsets": [0, 4]}, "overlap at 4"),
        ([pooled, lookup], {"codec": "zip"}, "codec 'zip'"),
        ([pooled], {"grad_codec": "zip"}, "grad_codec 'zip'"),
        ([pooled], {"features": [0, 0]}, "the same columns"),
        ([pooled], {"input": table}, r"input is float32 \[5, 8\]; .* \[4, 8\]"),
        ([lookup], {"shards": []}, "shards has 0 tensors"),
        ([lookup], {"shards": [table[:, :4]]}, "does not fit"),
        ([lookup], {"shards": [table.double()]}, "float64"),
        ([lookup], {"offsets": offsets[1:]}, "offsets needs"),
        ([lookup], {"modes": ["sum", "mean"]}, "lengths must have"),
        ([lookup], {"modes": ["max", "sum"]}, "modes 'max'"),
    ]:
        for operator in operators:
            with pytest.raises(ValueError, match=message):
                operator(**placement | usual[operator] | odd)
    assert (lookup(**placement | usual[lookup]) == 1).all()


def serve(lengths, indices, table, batches):
    """Rank 1 owns the first table, and rank 0 the second."""
    placement, samples = (batches, [1, 0]), sum(batches)
    offsets, own, _ = jagged(
        lengths, indices, None, *placement, [9, 9], 40, padded=True, num_offsets=samples + 1
    )
    sums = lookup([table], own, offsets, *placement, [8, 8], output_size=batches[0])
    return pooled(sums, *placement, [8, 8], reverse=True, output_size=8), sums


def arguments_for(ctx, batch, seed):
    generator = torch.Generator().manual_seed(seed + ctx.rank)
    lengths = torch.randint(3, (2 * batch,), generator=generator)
    indices = torch.randint(9, (30,), generator=generator)
    return to(ctx.device, [lengths, indices, random((9, 8), seed=ctx.rank)])


@on_ranks(2, timeout=600)
def test_one_compiled_graph_serves_all_sizes(ctx):
    def whole(lengths, indices, table):
        return serve(lengths, indices, table, [len(lengths) // 2] * 2)

    compiled = torch.compile(whole, fullgraph=True, dynamic=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (5, 7):
            arguments = arguments_for(ctx, batch, batch)
            assert all(map(torch.equal, compiled(*arguments), whole(*arguments)))


@needs_gpu
@on_ranks(2)
def test_a_replay_follows_the_lengths(ctx):
    arguments = arguments_for(ctx, 5, 0)
    graph, results = capture(lambda: serve(*arguments, [5, 5]))
    for seed in (10, 20):
        for static, new in zip(arguments, arguments_for(ctx, 5, seed), strict=True):
            static.copy_(new)
        graph.replay()
        assert all(map(torch.equal, results, serve(*arguments, [5, 5])))
