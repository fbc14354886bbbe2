"""Draws docs/performance.svg from a table in docs/performance.md."""

from bench import plots

LINES = {"mylib, tuned": "C0", "SGLang": "C4", "vLLM": "C1", "FlashInfer": "C2", "symm_mem": "C3"}
LINES |= {"A copy": "grey"}
UNITS = {"KiB": 2**10, "MiB": 2**20}
TICKS = {2**13: "8 KiB", 2**17: "128 KiB", 2**21: "2 MiB", 2**24: "16 MiB"}


def main() -> None:
    title = (
        "A bfloat16 sum of ordinary tensors. All ranks on one H100 under MPS: not NVLink figures"
    )
    figure, panels = plots.panels(3, title)
    for panel, world_size in zip(panels, "248", strict=True):
        rows = [row for row in plots.table_under("Ordinary inputs") if row["W"] == world_size]
        sizes = [int(count) * UNITS[unit] for count, unit in (row["Size"].split() for row in rows)]
        for name, color in LINES.items():
            times = [float(row[name]) for row in rows]
            panel.loglog(sizes, times, ":" if name == "A copy" else "-", color=color, label=name)
        panel.set(title=f"{world_size} ranks", ylim=(1, 1000))
        panel.set_xticks(list(TICKS), TICKS.values())
        panel.set_xticks([], minor=True)
        panel.set_yticks([1, 10, 100, 1000], ["1", "10", "100", "1000"])
    panels[0].set_ylabel("Microseconds a call")
    panels[0].legend()
    plots.save(figure, "performance.svg")
