"""Tuning files: where they are, and what they hold. docs/tuning.md has the format."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mylib import _stored

KERNELS = ("push_one_shot", "push_two_shot", "pull_one_shot", "pull_two_shot", "push_in_turns")
_FORMAT = "mylib tuning", 2


class Range(NamedTuple):
    up_to: int
    """The last size, in bytes."""
    kernel: str
    blocks: int | None = None


@dataclasses.dataclass(frozen=True)
class Tuning:
    device: str
    hardware: str
    """Empty for any, which no file can say."""
    ranges: Sequence[Range] = ()
    max_bytes: int | None = None
    nccl_window: bool = False


def usual_path() -> Path | None:
    if (given := os.environ.get("MYLIB_TUNING")) is not None:
        return Path(given).expanduser() if given else None
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "mylib", "tuning.json")


def path_for_init(given: Any) -> Path | None:
    """Only the file that nobody has named may be missing."""
    if given is None:
        path = usual_path()
        return path if path and ("MYLIB_TUNING" in os.environ or os.path.exists(path)) else None
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"tuning must be a file's path, not {given!r}")
    return Path(given).expanduser() if given else None


def read(path: Path) -> list[Tuning]:
    return [tuning for tuning, _ in _groups(path)[0]]


def add(path: Path, tuning: Tuning) -> None:
    """Replaces the group with the same hardware, and keeps the rest of the file."""
    old, comment = _groups(path) if _stored.has_content(path) else ([], None)
    group = {
        "device": tuning.device,
        "hardware": tuning.hardware,
        "max_bytes": tuning.max_bytes,
        "nccl_window": tuning.nccl_window,
        "ranges": [
            {key: value for key, value in each._asdict().items() if value is not None}
            for each in tuning.ranges
        ],
    }
    groups = {each.hardware: stored for each, stored in old}
    kept = groups.get(tuning.hardware, {})
    groups[tuning.hardware] = kept | group
    head = {} if comment is None else {"comment": comment}
    _stored.write(path, *_FORMAT, head | {"groups": list(groups.values())})


def flattened(tunings: Sequence[Tuning]) -> tuple[list[str], list[int]]:
    """As ops/control.cpp takes them."""
    texts, numbers = [], []
    for tuning in tunings:
        texts += [tuning.hardware, *(each.kernel for each in tuning.ranges)]
        numbers += [tuning.max_bytes, int(tuning.nccl_window), len(tuning.ranges)]
        numbers += [number for each in tuning.ranges for number in (each.up_to, each.blocks)]
    return texts, [-1 if number is None else number for number in numbers]


def _groups(path: Path) -> tuple[list[tuple[Tuning, Any]], Any]:
    """Each with its form in the file, and the file's comment."""
    top = _stored.read(path, *_FORMAT, ["groups"])
    groups: list[tuple[Tuning, Any]] = []
    for group in top["groups"].items():
        fields = group.fields(["device", "hardware", "ranges"], ["max_bytes", "nccl_window"])
        tuning = Tuning(
            fields["device"].text(["cpu", "cuda"]),
            fields["hardware"].text(),
            _ranges(fields["ranges"]),
            None if fields["max_bytes"].value is None else fields["max_bytes"].whole(),
            fields["nccl_window"].value is not None and fields["nccl_window"].truth(),
        )
        if any(tuning.hardware == other.hardware for other, _ in groups):
            fields["hardware"].refuse("is that of an earlier group; remove one of them")
        groups.append((tuning, group.value))
    return groups, top["comment"].value


def _ranges(node: _stored.Node) -> list[Range]:
    ranges: list[Range] = []
    for item in node.items():
        fields = item.fields(["up_to", "kernel"], ["blocks"])
        size = fields["up_to"].whole()
        if ranges and size <= ranges[-1].up_to:
            fields["up_to"].refuse(f"must be above the one before it, {ranges[-1].up_to}")
        blocks = None if fields["blocks"].value is None else fields["blocks"].whole()
        if blocks == 0:
            fields["blocks"].refuse("must be at least 1")
        ranges.append(Range(size, fields["kernel"].text(KERNELS), blocks))
    return ranges
