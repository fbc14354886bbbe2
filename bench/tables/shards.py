"""The 26 quantized tables that the benchmarks of bags look up in, and PyTorch's way to do so."""

from collections.abc import Callable

import torch
from torch import Tensor

import mylib
from mylib.testing import Context

TABLES, ROWS, DIM, BAG = 26, 2**20, 128, 20
BATCHES = [256, 2048]
FORMATS = {"fused8": "byte", "fused4": "4bit"}


def zipf_indices(batch: int) -> Tensor:
    """By table, sample and place in the bag. Exponent 1, with the popular rows spread out."""
    generator = torch.Generator().manual_seed(batch)
    popularity = (ROWS ** torch.rand(TABLES, batch, BAG, generator=generator)).long() - 1
    return torch.randperm(ROWS, generator=generator)[popularity]


class Shards:
    """One rank's."""

    def __init__(self, context: Context, format: str) -> None:
        self.format, self.share = format, ROWS // context.world_size
        self.begin = context.rank * self.share
        torch.manual_seed(context.rank)
        rows = mylib.quantize_table(torch.randn(self.share, DIM), format).to(context.device)
        self.tables = [rows.roll(table, 0) for table in range(TABLES)]

    def our_lookup(self, indices: Tensor) -> Callable[[], Tensor]:
        offsets = torch.arange(0, indices.numel() + 1, BAG, device=indices.device)
        arguments = (self.tables, indices.view(-1), offsets, [self.begin] * TABLES, [ROWS] * TABLES)
        return lambda: torch.ops.mylib.car_embedding_bags(
            *arguments, formats=[self.format] * TABLES
        )

    def torchs_lookups(self, indices: Tensor) -> Callable[[], list[Tensor]]:
        """They are given their own rows' indices, picked out beforehand."""
        own = (indices >= self.begin) & (indices < self.begin + self.share)
        picked = [
            (shard, table[mask] - self.begin, mask.sum(1).cumsum(0) - mask.sum(1))
            for shard, table, mask in zip(self.tables, indices, own, strict=True)
        ]
        bag = getattr(torch.ops.quantized, f"embedding_bag_{FORMATS[self.format]}_rowwise_offsets")
        return lambda: [bag(*arguments) for arguments in picked]
