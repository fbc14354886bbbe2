"""What became of each allreduce.

A graph from the cache has not been through the pass in this process. So each call carries its own
entry as a label, and hands it in when it runs.
"""

import dataclasses
import json


@dataclasses.dataclass(frozen=True, kw_only=True)
class Allreduce:
    """One allreduce of a compiled graph. The wording of its texts may change between releases."""

    source: str
    """The module that it is in, or else its file and line."""
    tensor: str
    """The dtype and shape, as in "bfloat16[s0, 4096]"."""
    group_name: str
    operator: str | None
    """The name in `torch.ops.mylib` of what ran, or None if the process group served it."""
    reason: str
    """Why it was not rewritten, or not fused further. May be empty."""

    def __str__(self) -> str:
        outcome = self.operator or "left alone"
        because = f" ({self.reason})" if self.reason else ""
        return f"{self.source}, {self.tensor}, group {self.group_name}: {outcome}{because}"


Change = tuple[str | None, str]
"""The operator and reason, where a call went otherwise than it was compiled."""

_seen: dict[tuple[str, Change | None], None] = {}


def label(entry: Allreduce, identity: str) -> str:
    """`identity` tells apart calls whose entries are equal."""
    return json.dumps([identity, dataclasses.asdict(entry)])


def record(label: str, change: Change | None = None) -> None:
    _seen[label, change] = None


def entries() -> list[Allreduce]:
    return [_entry(*seen) for seen in list(_seen)]


def clear() -> None:
    _seen.clear()


def _entry(label: str, change: Change | None) -> Allreduce:
    _identity, fields = json.loads(label)
    if change is not None:
        fields["operator"], fields["reason"] = change
    return Allreduce(**fields)
