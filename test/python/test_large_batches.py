"""Ranks' own batches at sizes that take many tiles, frames and rounds, beside plain torch."""

import dataclasses
import itertools

import pytest
import torch
from torch.nn import functional

from every_call import connect
from mylib.testing import on_ranks
from reference import assert_same_bits, needs_gpu
from reference_codec import round_trip
from test_batches import jagged, lookup, pooled
from test_graphs import capture

ROWS = 50


@dataclasses.dataclass
class Plan:
    """The tables are dealt out to the ranks, so that no owner's columns are neighbours."""

    ctx: object
    batches: list[int]
    dims: list[int]

    @property
    def placement(self):
        return self.batches, [table % len(self.batches) for table in range(len(self.dims))]

    def owned(self, rank):
        return range(rank, len(self.dims), len(self.batches))

    def whole(self, shape, below, seed):
        generator = torch.Generator(self.ctx.device).manual_seed(seed)
        return torch.randint(below, shape, generator=generator, device=self.ctx.device)

    def bags(self, rank, seed=0):
        """Returns the lengths and the indices of each feature. Some bags are very long."""
        lengths = self.whole((len(self.dims), self.batches[rank]), 5, seed + rank)
        lengths[::7, 3::1000] = 700
        counts = lengths.sum(1).tolist()
        return lengths, self.whole((sum(counts),), ROWS, seed + rank + 9).split(counts)

    def table(self, number):
        return self.whole((ROWS, self.dims[number]), 19, number).float() - 9


def plans(ctx):
    """A GPU's first plan has parts of more than two rounds. The second has more runs of columns
    than a kernel's arguments hold, and the third has columns that are not whole vectors."""
    long = 1000 if ctx.device.type == "cpu" else 20_000
    batches = [[long, long // 2 + 1, 0][rank % 3] for rank in range(ctx.world_size)]
    few = [70 + rank for rank in range(ctx.world_size)]
    yield Plan(ctx, batches, [128, 24, 8] * ctx.world_size)
    yield Plan(ctx, few, [8, 16, 40] * 30)
    yield Plan(ctx, few, [3, 4, 33, 12] * 2)


def pool(table, lengths, indices):
    bags = torch.repeat_interleave(lengths)
    return table.new_zeros(len(lengths), table.shape[1]).index_add_(0, bags, table[indices])


@on_ranks(2, 3, 8)
def test_indices_of_many_tiles(ctx):
    ranks = range(ctx.world_size)
    for plan, cut in itertools.product(plans(ctx), (ROWS, 20)):
        features, (batches, owners) = list(range(len(plan.dims))), plan.placement
        # The rows from `cut` on are the next rank's.
        shards = [(f, owners[f], 0, cut) for f in features]
        shards += [(f, (owners[f] + 1) % len(ranks), cut, ROWS) for f in features if cut < ROWS]
        bags = [plan.bags(rank) for rank in ranks]
        sizes, kept = [], []
        for (feature, owner, begin, end), (lengths, indices) in itertools.product(shards, bags):
            if owner == ctx.rank:
                has = (indices[feature] >= begin) & (indices[feature] < end)
                sizes.append(pool(has.long()[:, None], lengths[feature], slice(None))[:, 0])
                kept.append(torch.stack([indices[feature] - begin, indices[feature]])[:, has])
        capacity = sum(int(lengths.sum()) for lengths, _ in bags) * 2 // 3
        lengths, indices = bags[ctx.rank][0].flatten(), torch.cat(bags[ctx.rank][1])
        features, owners, begins, ends = map(list, zip(*shards, strict=True))
        results = jagged(
            *(lengths, indices, indices.float(), batches, owners, [ROWS] * len(plan.dims)),
            capacity=capacity,
            features=features,
            row_offsets=begins,
            row_counts=[end - begin for begin, end in zip(begins, ends, strict=True)],
        )
        ctx.comm.check()
        rows = functional.pad(whole := torch.cat(kept, 1), (0, capacity - whole.shape[1]))
        offsets = functional.pad(torch.cat(sizes).cumsum(0), (1, 0))
        assert all(map(torch.equal, results, (offsets, rows[0], rows[1].float())))


def delivered(plan, parts, codec):
    """`parts` has each owner's sums for this rank."""
    columns = {}
    for owner, part in enumerate(parts):
        if codec != "none" and part.numel():
            part = round_trip(part.cpu(), codec).view(part.shape).to(part)
        tables = plan.owned(owner)
        columns |= zip(tables, part.split([plan.dims[t] for t in tables], 1), strict=True)
    return torch.cat([columns[table] for table in sorted(columns)], 1)


def check_sums(ctx, name=""):
    kinds = [(torch.float32, "none"), (torch.bfloat16, "int8"), (torch.float64, "int4")]
    for plan, (dtype, codec) in itertools.product(plans(ctx), kinds):
        if codec != "none":
            plan.batches = [min(batch, 700) for batch in plan.batches]

        def sums_of(owner, plan=plan, dtype=dtype):
            width = sum(plan.dims[table] for table in plan.owned(owner))
            return (plan.whole((sum(plan.batches), width), 999, owner) / 7).to(dtype)

        parts = [sums_of(owner).split(plan.batches)[ctx.rank] for owner in range(ctx.world_size)]
        own, arguments = sums_of(ctx.rank), (*plan.placement, plan.dims)
        # Rank 0's rows are further apart than they are long.
        wide = functional.pad(own, (0, 0 if ctx.rank else 8))[:, : own.shape[1]]
        result = pooled(wide, *arguments, codec=codec, group_name=name)
        assert torch.equal(result, delivered(plan, parts, codec))
        back = pooled(delivered(plan, parts, "none"), *arguments, reverse=True, group_name=name)
        assert torch.equal(back, own)


def check_lookups(ctx, name=""):
    kinds = [(torch.float32, "none"), (torch.bfloat16, "int8")]
    for plan, (dtype, codec) in itertools.product(plans(ctx), kinds):
        if codec != "none":
            plan.batches = [min(batch, 700) for batch in plan.batches]
        lengths, indices = plan.bags(ctx.rank)
        count = len(plan.dims)
        capacity = 5 * sum(plan.batches) * count + 700 * count * 30
        offsets, own, _ = jagged(
            *(lengths.flatten(), torch.cat(indices), None, *plan.placement, [ROWS] * count),
            capacity=capacity,
            group_name=name,
        )
        result = lookup(
            *([plan.table(t) for t in plan.owned(ctx.rank)], own, offsets, *plan.placement),
            dims=plan.dims,
            lengths=lengths.flatten(),
            modes=(["sum", "mean"] * count)[:count],
            out_dtype=dtype,
            codec=codec,
            group_name=name,
        )
        sums = [pool(plan.table(t), lengths[t], indices[t]) for t in range(count)]
        parts = [torch.cat([sums[t] for t in plan.owned(r)], 1) for r in range(ctx.world_size)]
        divisors = lengths.clamp(min=1).float().T
        divisors[:, ::2] = 1
        divisors = divisors.repeat_interleave(lengths.new_tensor(plan.dims), 1)
        assert_same_bits(result, (delivered(plan, parts, codec) / divisors).to(dtype))


@on_ranks(2, 3, 8)
def test_sums_of_many_frames(ctx):
    check_sums(ctx)


@on_ranks(2, 3, 8)
def test_lookups_of_many_frames(ctx):
    check_lookups(ctx)
    ctx.comm.check()


@on_ranks(2)
def test_a_bad_index_among_many_is_named_on_all_ranks(ctx):
    batch = 100 if ctx.device.type == "cpu" else 20_000
    indices = torch.zeros(2 * batch, dtype=torch.int64, device=ctx.device)
    indices[-3] = 7 * ctx.rank
    offsets = torch.arange(2 * batch + 1, device=ctx.device)
    arguments = [torch.ones(5, 128, device=ctx.device)], indices, offsets, [batch] * 2, [0, 1]
    with pytest.raises(IndexError, match=f"on rank 1, indices has 7 at position {2 * batch - 3}"):
        _ = lookup(*arguments, [128, 128]), ctx.comm.check()


@needs_gpu
@pytest.mark.parametrize("options", [{"transport": "host"}, {"max_blocks": 1}], ids=str)
@on_ranks(3)
def test_other_grids_give_the_same_bits(ctx, options):
    with connect(ctx, **options) as comm:
        check_sums(ctx, comm.name)
        check_lookups(ctx, comm.name)
        comm.check()


@needs_gpu
@on_ranks(2, 3, 8)
def test_a_replay_sends_as_many_indices_as_there_are(ctx):
    plan = Plan(ctx, [300] * ctx.world_size, [16, 8] * ctx.world_size)
    count, tables = len(plan.dims), [plan.table(t) for t in plan.owned(ctx.rank)]
    lengths = plan.whole((count * 300,), 1, 0)
    indices = plan.whole((count * 3000,), 1, 0)

    def serve():
        arguments = lengths, indices, None, *plan.placement, [ROWS] * count, 2 * len(indices)
        offsets, own, _ = jagged(*arguments, padded=True)
        sums = lookup(tables, own, offsets, *plan.placement, plan.dims)
        back = pooled(sums, *plan.placement, plan.dims, reverse=True)
        return pooled(back, *plan.placement, plan.dims)

    graph, result = capture(serve)
    for seed in (10, 30, 50):
        sizes, chosen = plan.bags(ctx.rank, seed)
        lengths.copy_(sizes.flatten())
        indices[: sizes.sum()] = torch.cat(chosen)
        graph.replay()
        right = [pool(plan.table(t), sizes[t], chosen[t]) for t in range(count)]
        assert torch.equal(result, torch.cat(right, 1))
    ctx.comm.check()
