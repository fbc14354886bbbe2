"""Draws docs/codecs.svg from the tables in docs/performance.md."""

from bench import plots

CODECS = ["fp8", "int8", "int6", "int4"]
LINKS = {"host": "Host memory, over PCIe", "nccl": "NCCL, over sockets", "p2p": "The card's memory"}


def main() -> None:
    title = "Two ranks on one H200 under MPS: not NVLink figures"
    figure, (*panels, quality) = plots.panels(4, title)
    for panel, (transport, title) in zip(panels, LINKS.items(), strict=True):
        rows = [
            r
            for r in plots.table_under("Time by transport")
            if (r["Transport"], r["W"]) == (transport, "2")
        ]
        sizes = [row["Size"].replace(" ", "\n") for row in rows]
        for codec in CODECS:
            ratios = [float(row["none"]) / float(row[codec]) for row in rows]
            panel.plot(sizes, ratios, marker="o", markersize=3, label=codec)
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set(title=title, ylim=(0, 3.2))
    panels[0].set_ylabel("Speed-up over no codec")
    panels[-1].legend()

    changes = {row["Codec"]: row["Change"] for row in plots.table_under("Accuracy")}
    heights = [float(changes[codec].rstrip("%")) for codec in CODECS]
    bars = quality.bar(CODECS, heights, color=["C0", "C1", "C2", "C3"])
    quality.bar_label(bars, [changes[codec] for codec in CODECS])
    quality.set(title="Rise in GPT-2's perplexity", ylabel="%", ymargin=0.12)
    plots.save(figure, "codecs.svg")
