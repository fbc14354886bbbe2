"""Makes a distributed checkpoint refuse ranks that save different shards under one key."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import planner_helpers
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem


class _LayoutIndex(MetadataIndex):
    """The planner compares the ranks' indices to drop duplicates. That is its only look at them."""

    layout: list[int]

    def __new__(cls, *args: Any, layout: list[int] | None = None, **kwargs: Any) -> Any:
        """The copy that the planner makes for the stored metadata is of torch's own class."""
        return MetadataIndex(*args, **kwargs) if layout is None else super().__new__(cls)

    def __init__(self, fqn: str, offset: Sequence[int] | None, *, layout: list[int]) -> None:
        super().__init__(fqn, offset)
        object.__setattr__(self, "layout", layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return _index, (self.fqn, self.offset, self.layout)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MetadataIndex) or self.fqn != other.fqn:
            return False
        if isinstance(other, _LayoutIndex) and self.layout != other.layout:
            layer = self.fqn.removesuffix("_extra_state")
            raise ValueError(
                f"ranks hold different shards of {layer}weight, and this checkpoint would keep "
                "only one; make the layers of mylib.nn with dtensor=True, or save each rank's "
                "state under a key of its own"
            )
        return self.offset == other.offset

    __hash__ = MetadataIndex.__hash__


def _index(fqn: str, offset: Sequence[int] | None, layout: list[int]) -> MetadataIndex:
    return _LayoutIndex(fqn, offset, layout=layout)


def write_item(fqn: str, layout: Tensor) -> WriteItem:
    item = planner_helpers._create_write_item_for_tensor(fqn, layout)
    return dataclasses.replace(item, index=_index(fqn, item.index.offset, layout.tolist()))
