"""Draws a benchmark's results."""

from pathlib import Path

from matplotlib.figure import Figure

from mylib._bench.results import Run
from mylib._timing import size_name


def plot(run: Run, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    times, bandwidths = figure.subplots(1, 2)
    for library in run.libraries():
        points = [point for point in run.points if point.library == library]
        sizes = [point.size for point in points]
        times.plot(sizes, [point.microseconds for point in points], "o-", label=library)
        bandwidths.plot(sizes, [run.bandwidths(point)[1] for point in points], "o-")
    times.set(yscale="log", ylabel="Microseconds a call")
    bandwidths.set(ylabel="Bus bandwidth, GB/s")
    for axes in (times, bandwidths):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda size, _: size_name(size))
        axes.grid(alpha=0.3)
    times.legend()
    figure.suptitle("\n".join(run.heading()[:3]), size=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
