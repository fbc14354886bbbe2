"""python -m mylib bench: the allreduce's time and bandwidth, beside PyTorch's."""

import argparse
import importlib.util
from pathlib import Path

from mylib import _commands
from mylib._bench import results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _commands.add_measuring(parser, "2K")
    parser.add_argument(
        "--dtype", choices=results.DTYPES, default="bfloat16", help="(default: bfloat16)"
    )
    parser.add_argument("--max-bytes", type=_commands.byte_count, help="as in mylib.init")
    parser.add_argument("--eager", action="store_true", help="time GPU calls outside CUDA graphs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="store the results there")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to draw")
    parser.add_argument("--show", type=Path, metavar="FILE", help="take stored results instead")


def main(options: argparse.Namespace) -> int:
    from mylib._bench import measure, symmetric

    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise _commands.UsageError("--plot must end in .png, .svg or .pdf")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise _commands.UsageError("--plot needs matplotlib: pip install matplotlib")
    for path in filter(None, [options.json, options.plot]):
        _commands.check_writable(path)
    run: results.Run | None
    if options.show:
        try:
            run = results.read(options.show)
        except ValueError as error:
            raise _commands.UsageError(error) from None
    else:
        options.sizes = _commands.doubling_sizes(options)
        run = _commands.on_all_ranks(measure.measure, options, symmetric.ENVIRONMENT)
    if run is None:
        return 0
    print(results.table(run))
    if options.json:
        results.write(options.json, run)
    if options.plot:
        from mylib._bench.plot import plot

        plot(run, options.plot)
    return 0
