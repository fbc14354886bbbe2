"""Where a rank stands in a new group."""

import dataclasses
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


@dataclasses.dataclass(frozen=True)
class Place:
    store: dist.Store
    rank: int
    size: int
    timeout: timedelta
    name: str
    global_ranks: list[int]
    """Empty for the world, as torch has it."""

    @classmethod
    def of(cls, told: Any) -> "Place":
        """From what torch tells the maker of a backend."""
        member = (told.store, told.group_rank, told.group_size)
        return cls(*member, told.timeout, told.group_id, told.global_ranks_in_group)

    def split(
        self, store: dist.Store, ranks: Sequence[int], timeout: timedelta, name: str
    ) -> "Place | None":
        """This rank's place among some of the group's `ranks`, if it is one of them."""
        if len(set(ranks)) != len(ranks) or not set(ranks) <= set(range(self.size)):
            raise ValueError(f"ranks must be distinct and below {self.size}, not {list(ranks)}")
        if self.rank not in ranks:
            return None
        in_world = [(self.global_ranks or range(self.size))[rank] for rank in ranks]
        return Place(store, ranks.index(self.rank), len(ranks), timeout, name, in_world)
