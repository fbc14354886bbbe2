"""Tuning files: where they are, and what they hold. docs/tuning.md has the format."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mylib import _stored

KERNELS = ("push_one_shot", "push_two_shot", "pull_one_shot", "pull_two_shot")
_FORMAT = "mylib tuning", 1


@dataclasses.dataclass(frozen=True)
class Tuning:
    device: str
    hardware: str
    """Empty for any, which no file can say."""
    ranges: Sequence[tuple[int, str]] = ()
    """The last size in bytes of each, and its kernel."""
    max_bytes: int | None = None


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
        "ranges": [{"up_to": size, "kernel": kernel} for size, kernel in tuning.ranges],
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
        texts += [tuning.hardware, *(kernel for _, kernel in tuning.ranges)]
        numbers += [-1 if tuning.max_bytes is None else tuning.max_bytes, len(tuning.ranges)]
        numbers += [size for size, _ in tuning.ranges]
    return texts, numbers


def _groups(path: Path) -> tuple[list[tuple[Tuning, Any]], Any]:
    """Each with its form in the file, and the file's comment."""
    top = _stored.read(path, *_FORMAT, ["groups"])
    groups: list[tuple[Tuning, Any]] = []
    for group in top["groups"].items():
        fields = group.fields(["device", "hardware", "ranges"], ["max_bytes"])
        tuning = Tuning(
            fields["device"].text(["cpu", "cuda"]),
            fields["hardware"].text(),
            _ranges(fields["ranges"]),
            None if fields["max_bytes"].value is None else fields["max_bytes"].whole(),
        )
        if any(tuning.hardware == other.hardware for other, _ in groups):
            fields["hardware"].refuse("is that of an earlier group; remove one of them")
        groups.append((tuning, group.value))
    return groups, top["comment"].value


def _ranges(node: _stored.Node) -> list[tuple[int, str]]:
    ranges: list[tuple[int, str]] = []
    for item in node.items():
        fields = item.fields(["up_to", "kernel"])
        size = fields["up_to"].whole()
        if ranges and size <= ranges[-1][0]:
            fields["up_to"].refuse(f"must be above the one before it, {ranges[-1][0]}")
        ranges.append((size, fields["kernel"].text(KERNELS)))
    return ranges
