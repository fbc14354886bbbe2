"""Lookups in sharded tables equal torch's in whole ones."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import reference_codec
from mylib.testing import on_ranks
from reference import DTYPES, FLOATS, WORLD_SIZES, assert_same_bits, random
from reference_tables import (
    FORMATS,
    embedding,
    embedding_bag,
    embedding_bags,
    make_bags,
    make_table,
    many_tables,
    pooled,
    seeded,
    shard_of,
)
from test_layouts import LAYOUTS, stored_as


@on_ranks(1, *WORLD_SIZES)
def test_embedding_gives_each_rows_own_bits(ctx):
    for format, shape in itertools.product(FORMATS, [(), (0,), (3, 50)]):
        table, values, options = make_table(41, 77 if "tbe" in format else 76, format)
        shard, begin = shard_of(ctx, table)
        indices = torch.randint(41, shape, **seeded(1))
        assert_same_bits(embedding(shard, indices, begin, 41, **options), values[indices], format)
        for dtype in FLOATS:
            result = embedding(shard, indices.int(), begin, 41, out_dtype=dtype, **options)
            assert_same_bits(result, values[indices].to(dtype), f"{format} {dtype}")
    for dtype in DTYPES:
        table = random((41, 9), dtype)
        table[7] = -0.0
        shard, begin = shard_of(ctx, table)
        assert_same_bits(embedding(shard, torch.arange(41), begin, 41), table)


@on_ranks(3)
def test_many_rows_and_rows_wider_than_the_workspace(ctx):
    for rows, dim, count in [(1000, 64, 30_000), (5, 400_001, 7)]:
        table = random((rows, dim))
        shard, begin = shard_of(ctx, table)
        indices = torch.randint(rows, (count,), **seeded(1))
        assert_same_bits(embedding(shard, indices, begin, rows), table[indices])
        result = embedding_bag(shard, indices, torch.arange(count), begin, rows)
        assert_same_bits(result, table[indices])


@on_ranks(1, *WORLD_SIZES)
def test_bags_of_every_format_and_option(ctx):
    indices, offsets = make_bags(60, 41)
    weights = torch.randn(len(indices), **seeded(2))
    kinds = [("sum", None), ("sum", weights), ("mean", None)]
    for format, (mode, given), padding in itertools.product(FORMATS, kinds, [None, 3, -1]):
        table, values, options = make_table(41, 77 if "tbe" in format else 76, format)
        shard, begin = shard_of(ctx, table)
        common = {"mode": mode, "padding_idx": padding}
        result = embedding_bag(shard, indices, offsets[:-1], begin, 41, given, **common, **options)
        assert_close(result, pooled(values, indices, offsets, given, **common))
        options |= {"include_last_offset": True, **common}
        again = embedding_bag(shard, indices.int(), offsets.int(), begin, 41, given, **options)
        assert_same_bits(again, result)
    dist.broadcast(again, 0)
    assert_same_bits(result, again)


@on_ranks(3)
def test_long_bags_in_rows_of_any_width(ctx):
    offsets = torch.tensor([0, 31, 63, 96, 96, 161, 700])
    indices = torch.randint(41, (700,), **seeded(1))
    weights = torch.randint(-3, 4, (700,), **seeded(2))
    kinds = [*((format, torch.float32) for format in FORMATS), *(("dense", t) for t in FLOATS[1:])]
    for (format, dtype), dim in itertools.product(kinds, [4, 16, 48, 100, 128, 2064]):
        table, values, options = make_table(41, dim, format)
        if format == "dense":
            table = values = table.to(dtype)
        shard, begin = shard_of(ctx, table)
        assert_same_bits(embedding(shard, indices, begin, 41, **options), values[indices])
        options |= {"out_dtype": torch.float32}
        result = embedding_bag(
            shard, indices, offsets[:-1], begin, 41, weights.to(dtype), **options
        )
        expected = pooled(values.double(), indices, offsets, weights.double()).float()
        assert_close(result, expected, rtol=1e-5, atol=1e-3, msg=f"{format} {dtype} {dim}")


@on_ranks(3)
def test_bags_are_summed_in_float32_or_float64_and_rounded_once(ctx):
    indices, offsets = make_bags(60, 41)
    for dtype, out_dtype, mode in itertools.product(FLOATS, [None, *FLOATS], ["sum", "mean"]):
        table = torch.randint(-250, 250, (41, 33), **seeded(0)).to(dtype)
        shard, begin = shard_of(ctx, table)
        sums = pooled(table.to(torch.promote_types(dtype, torch.float32)), indices, offsets)
        expected = sums if mode == "sum" else sums / offsets.diff().clamp(min=1)[:, None]
        options = {"mode": mode, "out_dtype": out_dtype}
        result = embedding_bag(shard, indices, offsets[:-1], begin, 41, **options)
        assert_same_bits(result, expected.to(out_dtype or dtype), f"{dtype} {options}")


@on_ranks(2)
def test_a_mean_divides_by_the_whole_bags_count(ctx):
    shard = torch.tensor([[1.0], [2], [4], [9]]).chunk(2)[ctx.rank]
    bag = torch.tensor([0, 1, 3]), torch.tensor([0])
    assert embedding_bag(shard, *bag, 2 * ctx.rank, 4, mode="mean").item() == 4


@on_ranks(3)
def test_shards_may_be_empty_or_padded(ctx):
    table = random((10, 4))
    padded = torch.cat([table[6:], torch.full((5, 4), torch.nan)])
    shard, begin = [(table[:6], 0), (table[:0], 3), (padded, 6)][ctx.rank]
    indices = torch.tensor([9, 0, 10, 6, -1, 5, 2**62, -(2**63)])
    expected = table[indices.clamp(0, 9)] * ((indices >= 0) & (indices < 10))[:, None]
    assert torch.equal(embedding(shard, indices, begin, 10, out_of_range="zero"), expected)
    options = {"mode": "mean", "out_of_range": "zero"}
    result = embedding_bag(shard, indices, torch.tensor([0, 4]), begin, 10, **options)
    assert_close(result, expected.view(2, 4, 4).mean(1))


@on_ranks(*WORLD_SIZES)
def test_wide_rows_where_ranks_differ_in_layout(ctx):
    table = random((41, 2600), torch.bfloat16)
    shard, begin = shard_of(ctx, table)
    for turn, tokens in enumerate([1, 3, 8, 41, 300]):
        indices = torch.randint(41, (tokens,), **seeded(turn))
        given = stored_as(LAYOUTS[(turn + ctx.rank) % len(LAYOUTS)], shard, ctx.device)
        assert_same_bits(embedding(given, indices, begin, 41), table[indices], f"{tokens} tokens")


@on_ranks(2)
def test_any_layout_of_any_argument(ctx):
    indices, offsets = make_bags(20, 41)
    weights = torch.randn(len(indices), **seeded(2))
    for format, layout in itertools.product(["dense", "fused8", "tbe4"], LAYOUTS[1:]):
        table, values, options = make_table(41, 24, format)
        shard, begin = shard_of(ctx, table)
        dense = embedding_bag(shard, indices, offsets, begin, 41, weights, **options)
        *given, scales = (
            stored_as(layout if ctx.rank else "dense", each, ctx.device)
            for each in (shard, indices, offsets, weights)
        )
        assert_same_bits(embedding_bag(*given, begin, 41, scales, **options), dense, layout)
        square = stored_as(layout, indices[:16].view(4, 4), ctx.device)
        assert_same_bits(
            embedding(given[0], square, begin, 41, **options), values[square.cpu()], layout
        )


@on_ranks(2)
def test_indices_after_the_last_offset_are_ignored(ctx):
    table = random((10, 4))
    shard, begin = shard_of(ctx, table)
    indices, offsets = torch.tensor([1, 8, 999]), torch.tensor([0, 0, 2, 2])
    result = embedding_bag(shard, indices, offsets, begin, 10, include_last_offset=True)
    assert torch.equal(result, torch.stack([table[0] * 0, table[1] + table[8], table[0] * 0]))
    assert embedding_bag(shard, indices, offsets[:0], begin, 10).shape == (0, 4)
    assert not embedding_bag(shard, indices[:0], offsets[:2], begin, 10, mode="mean").any()


@on_ranks(2)
def test_a_table_of_over_4_gib_is_read_in_place(ctx):
    rows, dim = 2**20 + 3, 1024
    # On the CPU, only the pages that are written take memory.
    shard = torch.empty(rows if ctx.rank else 0, dim, device=ctx.device)
    indices = torch.tensor([0, 2**19 - 1, 2**19, 2**20 - 1, 2**20, rows - 1])
    expected = random((len(indices), dim))
    if ctx.rank:
        shard[indices] = expected.to(ctx.device)
    assert_same_bits(embedding(shard, indices.int(), 0, rows), expected)
    assert_same_bits(embedding_bag(shard, indices.int(), torch.arange(6), 0, rows), expected)


@pytest.mark.parametrize(("batch", "count"), [(0, 28), (24, 150), (2400, 28)])
@on_ranks(1, 3, 8)
def test_many_tables_whole_and_scattered(ctx, batch, count):
    arguments, options, tables, bags = many_tables(ctx, batch, count)
    weights = [torch.randn(len(indices), **seeded(5)) for indices, _ in bags]
    for mode, given in [("sum", weights), ("mean", [None] * len(bags))]:
        joined = torch.cat(given) if mode == "sum" else None
        result = embedding_bags(*arguments, joined, mode=mode, **options)
        parts = zip(tables, bags, given, strict=True)
        assert_close(result, torch.cat([pooled(t, *bag, w, mode=mode) for t, bag, w in parts], 1))
        scatter = {"scatter_world_size": ctx.world_size, "out_dtype": torch.bfloat16}
        own = embedding_bags(*arguments, joined, mode=mode, **options, **scatter)
        assert_same_bits(own, result.tensor_split(ctx.world_size)[ctx.rank].bfloat16())


@on_ranks(3)
def test_a_codec_encodes_each_ranks_sums(ctx):
    table = torch.randint(-99, 99, (41, 1001), **seeded(0)).float()
    shard, begin = shard_of(ctx, table)
    indices, offsets = make_bags(3 * 400, 41)
    alone = torch.zeros_like(table)
    alone[begin : begin + len(shard)] = shard
    parts = [torch.empty(3 * 400, 1001) for _ in range(3)]
    dist.all_gather(parts, pooled(alone, indices, offsets))
    for codec in ("bf16", "int4"):
        result = embedding_bag(shard, indices, offsets[:-1], begin, 41, codec=codec)
        assert_same_bits(result, reference_codec.reduce(parts, codec), codec)
        options = {"codec": codec, "scatter_world_size": 3}
        own = embedding_bags([shard], indices, offsets, [begin], [41], **options)
        expected = sum(reference_codec.round_trip(x.chunk(3)[ctx.rank], codec) for x in parts)
        assert_same_bits(own, expected, codec)
