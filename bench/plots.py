"""What the scripts share that draw the manual's plots from its tables. Needs matplotlib."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def table_with(page: Path, column: str) -> list[dict[str, str]]:
    for paragraph in page.read_text().split("\n\n"):
        rows = [
            [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in paragraph.splitlines()
        ]
        if column in rows[0]:
            return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]
    raise ValueError(f"{page} has no table with a column {column!r}")


def panels(count: int, title: str) -> tuple[Any, Any]:
    """A figure, and its panels side by side."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(1, count, figsize=(11, 3), layout="constrained")
    figure.suptitle(title)
    return figure, axes


def save_beside(page: Path, figure: Any) -> None:
    figure.savefig(page.with_suffix(".svg"), metadata={"Date": None})
