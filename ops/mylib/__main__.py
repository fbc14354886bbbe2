"""The command line: python -m mylib."""

import argparse
import sys

from mylib import _demo


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mylib", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="generate text with a tensor-parallel GPT-2", allow_abbrev=False
    )
    _demo.add_arguments(demo)
    return _demo.main(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
