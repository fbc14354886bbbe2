"""What the scripts share that draw the manual's plots from its tables. They need matplotlib."""

import itertools
from typing import Any

import matplotlib.pyplot as plt

from bench import ROOT

DOCS = ROOT / "docs"
PAGE = DOCS / "performance.md"


def table_under(heading: str) -> list[dict[str, str]]:
    """The rows of the first table after a level-3 heading of the page."""
    lines = PAGE.read_text().splitlines()
    after = lines[lines.index(f"### {heading}") :]
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: line[:1] != "|", after))
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(head, row, strict=True)) for row in rows]


def panels(count: int, title: str) -> tuple[Any, Any]:
    """A figure, and its panels side by side."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(1, count, figsize=(11, 3), layout="constrained")
    figure.suptitle(title)
    return figure, axes


def save(figure: Any, name: str) -> None:
    figure.savefig(DOCS / name, metadata={"Date": None})
