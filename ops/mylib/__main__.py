"""The command line: python -m mylib."""

import argparse
import sys

from mylib import _bench, _commands, _demo, _soak, _tune, testing
from mylib._health import accept, doctor


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mylib", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module, summary in [
        ("accept", accept, "check every operator, under stress too, and write a report"),
        ("bench", _bench, "time the allreduce beside torch.distributed's and symm_mem's"),
        ("demo", _demo, "generate text with a tensor-parallel GPT-2"),
        ("doctor", doctor, "show the versions, GPUs, links and routes, and what is wrong"),
        ("soak", _soak, "make random calls with random pauses, and verify every result"),
        ("tune", _tune, "find the fastest kernel for each size, and keep that for mylib.init"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def main() -> int:
    options = make_parser().parse_args()
    try:
        return options.main(options)
    except (_commands.UsageError, testing.RankError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, _commands.UsageError) else 1


if __name__ == "__main__":
    sys.exit(main())
