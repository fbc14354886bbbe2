"""Draws docs/codecs.svg from the tables in docs/codecs.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "codecs.md"
CODECS = ["fp8", "int8", "int6", "int4"]
LINKS = {"host": "Host memory, over PCIe", "nccl": "NCCL, over sockets", "p2p": "The card's memory"}


def table_with(column: str) -> list[dict[str, str]]:
    for paragraph in PAGE.read_text().split("\n\n"):
        rows = [
            [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in paragraph.splitlines()
        ]
        if column in rows[0]:
            return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]
    raise ValueError(f"{PAGE} has no table with a column {column!r}")


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (*panels, quality) = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
    figure.suptitle("Two ranks on one H200 under MPS: not NVLink figures")
    for panel, (transport, title) in zip(panels, LINKS.items(), strict=True):
        rows = [r for r in table_with("Size") if (r["Transport"], r["W"]) == (transport, "2")]
        sizes = [row["Size"].replace(" ", "\n") for row in rows]
        for codec in CODECS:
            ratios = [float(row["none"]) / float(row[codec]) for row in rows]
            panel.plot(sizes, ratios, marker="o", markersize=3, label=codec)
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set(title=title, ylim=(0, 3.2))
    panels[0].set_ylabel("Speed-up over no codec")
    panels[-1].legend()

    changes = {row["Codec"]: row["Change"] for row in table_with("Change")}
    heights = [float(changes[codec].rstrip("%")) for codec in CODECS]
    bars = quality.bar(CODECS, heights, color=["C0", "C1", "C2", "C3"])
    quality.bar_label(bars, [changes[codec] for codec in CODECS])
    quality.set(title="Rise in GPT-2's perplexity", ylabel="%", ymargin=0.12)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
