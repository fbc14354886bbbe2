"""A benchmark's results, as a file and as a table. docs/tuning.md has the format."""

import dataclasses
from pathlib import Path

import torch

from mylib import _stored

DTYPES = ("bfloat16", "float16", "float32")
_FORMAT = "mylib bench", 1


@dataclasses.dataclass(frozen=True)
class Point:
    library: str
    size: int
    microseconds: float
    kernel: str


@dataclasses.dataclass(frozen=True)
class Run:
    hardware: str
    world_size: int
    dtype: str
    notes: list[str]
    points: list[Point]

    def bandwidths(self, point: Point) -> tuple[float, float]:
        """In GB/s, as nccl-tests has them: the algorithm's, and the bus's."""
        plain = point.size / point.microseconds / 1000
        return plain, plain * 2 * (self.world_size - 1) / self.world_size

    def heading(self) -> list[str]:
        return [f"Sums of {self.dtype} on {self.hardware}", *self.notes]

    def libraries(self) -> list[str]:
        return list(dict.fromkeys(point.library for point in self.points))


def write(path: Path, run: Run) -> None:
    _stored.write(path, *_FORMAT, dataclasses.asdict(run))


def read(path: Path) -> Run:
    top = _stored.read(path, *_FORMAT, [field.name for field in dataclasses.fields(Run)])
    points = []
    for item in top["points"].items():
        fields = item.fields([field.name for field in dataclasses.fields(Point)])
        library, kernel = fields["library"].text(), fields["kernel"].text()
        size, time = (_above_zero(fields[key]) for key in ("size", "microseconds"))
        points.append(Point(library, size.whole(), time.number(), kernel))
    notes = [note.text() for note in top["notes"].items()]
    world_size = _above_zero(top["world_size"]).whole()
    return Run(top["hardware"].text(), world_size, top["dtype"].text(DTYPES), notes, points)


def _above_zero(node: _stored.Node) -> _stored.Node:
    return node if node.number() > 0 else node.refuse("must be above 0")


def table(run: Run) -> str:
    def row(size: object, count: object, groups: list[tuple[str, ...]]) -> str:
        cells = "".join("  {:>10}{:>8}{:>8}  {:<17}".format(*group) for group in groups)
        return f"{size:>12}{count:>12}{cells}".rstrip()

    def cells_of(point: Point | None) -> tuple[str, ...]:
        if point is None:
            return ("-",) * 4
        numbers = point.microseconds, *run.bandwidths(point)
        return *(f"{number:.2f}" for number in numbers), point.kernel

    libraries = run.libraries()
    lines = [f"# {note}" for note in run.heading()]
    lines.append((" " * 24 + "".join(f"  {name:^26}{'':19}" for name in libraries)).rstrip())
    lines.append(row("size", "count", [("time", "algbw", "busbw", "kernel")] * len(libraries)))
    lines.append(row("(B)", "(elements)", [("(us)", "(GB/s)", "(GB/s)", "")] * len(libraries)))
    points = {(point.size, point.library): point for point in run.points}
    for size in sorted({size for size, _ in points}):
        groups = [cells_of(points.get((size, name))) for name in libraries]
        lines.append(row(size, size // getattr(torch, run.dtype).itemsize, groups))
    return "\n".join(lines)
