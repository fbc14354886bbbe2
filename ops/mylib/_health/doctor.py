"""python -m mylib doctor: a short look at the software, the GPUs and their links."""

import argparse

from mylib import _commands
from mylib._health import links, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout", type=_commands.positive, default=300, help="in seconds, for all (default: 300)"
    )
    running.add_arguments(parser)


def main(options: argparse.Namespace) -> int:
    return running.run(
        links.CHECKS,
        options,
        options.timeout,
        lambda report: print(report.json() if options.json else report.text()),
    )
