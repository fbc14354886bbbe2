"""Ranks' own batches and placements of their tables, with the exchanges in plain Python."""

import dataclasses
import itertools
import random

import torch


@dataclasses.dataclass
class Shard:
    feature: int
    owner: int
    rows: range
    columns: range


@dataclasses.dataclass
class Job:
    """`bags[rank][feature][sample]` is a list of indices. An index's weight follows from it."""

    sizes: list[tuple[int, int]]
    shards: list[Shard]
    bags: list[list[list[list[int]]]]

    @staticmethod
    def of(world_size, seed, kinds="table column row", batches=None):
        pick = random.Random(seed)
        sizes, shards, ranks = [], [], range(world_size)
        # A rank may have no shard, and no sample.
        owners = ranks[: max(world_size - seed % 2, 1)]
        for feature, kind in enumerate(2 * kinds.split()):
            rows, dim = pick.randint(1, 40), pick.choice([8, 16, 24])
            sizes.append((rows, dim))
            cuts = {"row": [0, rows], "column": [0, dim]}
            if kind in cuts:
                step = 1 if kind == "row" else 8
                cuts[kind] = sorted([*cuts[kind], pick.randrange(0, cuts[kind][1], step)])
            parts = (itertools.starmap(range, itertools.pairwise(each)) for each in cuts.values())
            shards += [Shard(feature, pick.choice(owners), *at) for at in itertools.product(*parts)]
        shards = [shard for shard in shards if shard.columns]
        pick.shuffle(shards)
        bags = [
            [
                [pick.choices(range(rows), k=pick.choice([0, 1, 1, 2, 7])) for _ in range(batch)]
                for rows, _ in sizes
            ]
            for batch in batches or [pick.choice([0, 1, 5, 12]) for _ in ranks]
        ]
        return Job(sizes, shards, bags)

    @property
    def placement(self):
        return [len(own[0]) for own in self.bags], [shard.owner for shard in self.shards]

    @property
    def of_rows(self):
        return {
            "num_rows": [rows for rows, _ in self.sizes],
            "features": [shard.feature for shard in self.shards],
            "row_offsets": [shard.rows.start for shard in self.shards],
            "row_counts": [len(shard.rows) for shard in self.shards],
        }

    @property
    def of_columns(self):
        return {
            "dims": [len(shard.columns) for shard in self.shards],
            "features": [shard.feature for shard in self.shards],
            "column_offsets": [shard.columns.start for shard in self.shards],
        }

    @property
    def capacity(self):
        return max(len(self.received(rank)[1]) for rank in range(len(self.bags)))

    def owned(self, rank):
        return [shard for shard in self.shards if shard.owner == rank]

    def given(self, rank):
        """Returns the lengths, the indices and the weights."""
        bags = list(itertools.chain(*self.bags[rank]))
        indices = torch.tensor(list(itertools.chain(*bags)), dtype=torch.int64)
        return torch.tensor(list(map(len, bags)), dtype=torch.int64), indices, weight_of(indices)

    def received(self, rank):
        """Returns the offsets, the indices and the weights."""
        offsets, indices, firsts = [0], [], []
        for shard in self.owned(rank):
            for bag in (bag for own in self.bags for bag in own[shard.feature]):
                indices += [index for index in bag if index in shard.rows]
                firsts += [shard.rows.start] * (len(indices) - len(firsts))
                offsets.append(len(indices))
        indices, firsts = (torch.tensor(each, dtype=torch.int64) for each in (indices, firsts))
        return torch.tensor(offsets), indices - firsts, weight_of(indices)


def weight_of(indices):
    return (indices % 4 + 1) / 2
