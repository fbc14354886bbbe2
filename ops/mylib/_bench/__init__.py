"""python -m mylib bench: the allreduce's time and bandwidth, beside PyTorch's."""

import argparse

from mylib import _commands, _stored, _tuning
from mylib._bench import results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--min-size", type=_commands.byte_count, default="2K", help="(default: 2K)")
    _commands.add_measuring(parser)
    parser.add_argument(
        "--dtype", choices=results.DTYPES, default="bfloat16", help="(default: bfloat16)"
    )
    parser.add_argument("--max-bytes", type=_commands.byte_count, help="as in mylib.init")
    parser.add_argument("--eager", action="store_true", help="time GPU calls outside CUDA graphs")
    parser.add_argument(
        "--json", type=_commands.path, metavar="FILE", help="store the results there"
    )
    parser.add_argument(
        "--plot", type=_commands.path, metavar="FILE", help="a .png, .svg or .pdf to draw"
    )
    parser.add_argument(
        "--show", type=_commands.path, metavar="FILE", help="take stored results instead"
    )


def _read_files(options: argparse.Namespace) -> results.Run | None:
    """Returns the results to show. The other files are only checked."""
    options.tuning = _tuning.path_for_init(None) or ""
    if _commands.is_publisher():
        if options.tuning and not options.show:
            _tuning.read(options.tuning)
        if options.json and _stored.has_content(options.json):
            try:
                results.read(options.json)
            except ValueError as error:
                raise ValueError(f"--json replaces only earlier results, but {error}") from None
    return results.read(options.show) if options.show else None


def main(options: argparse.Namespace) -> int:
    from mylib._bench import measure, symmetric

    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise _commands.UsageError("--plot must end in .png, .svg or .pdf")
    try:
        if options.plot:
            from mylib._bench.plot import plot
    except ImportError as error:
        raise _commands.UsageError(f"--plot needs matplotlib ({error}); install it") from None
    for path in filter(None, [options.json, options.plot]):
        _commands.check_writable(path)
    if options.min_size == 0 or options.min_size % 16:
        raise _commands.UsageError("--min-size must be a multiple of 16, from 16 up")
    try:
        run = _read_files(options)
    except ValueError as error:
        raise _commands.UsageError(error) from None
    if run is None:
        options.sizes = _commands.doubling_sizes(options.min_size, options)
        run = _commands.measure_on_all_ranks(measure.on_rank, options, symmetric.ENVIRONMENT)
    if run is None:
        return 0
    print(results.table(run))
    if options.json:
        results.write(options.json, run)
    if options.plot:
        plot(run, options.plot)
    return 0
