"""python -m mylib soak: starts the ranks, or joins torchrun's."""

import argparse
import math
import sys

import torch.distributed as dist

from mylib import _commands, testing
from mylib._soak.rounds import soak


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calls", type=_commands.positive, default=100_000, help="at least (default: 100000)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the calls (default: 0)")
    _commands.add_world_size(parser)


def main(options: argparse.Namespace) -> int:
    terminal = _commands.terminal()
    if dist.is_torchelastic_launched():
        with _commands.joined_to_torchrun() as context:
            report = soak(context, options.calls, options.seed, terminal=terminal)
        if context.rank == 0:
            print(report)
        return 0
    with testing.Ranks(options.world_size) as ranks:
        print(f"Making {options.calls} calls on {options.world_size} ranks", flush=True)
        try:
            reports = ranks.run(
                soak, options.calls, options.seed, terminal=terminal, timeout=math.inf
            )
            print(reports[0])
        except testing.RankError as error:
            print(error, file=sys.stderr)
            return 1
    return 0
