"""Shows that time grows in proportion to a message, far beyond the workspace: two ranks."""

import functools

import torch

from bench import common
from bench.common import MIB
from mylib.testing import Context

Row = tuple[str, float, float, float]


def measure(context: Context) -> tuple[str, list[Row]]:
    workspace = context.comm.stats()["workspace_bytes"]
    counts = {
        "One workspace": workspace // 2,
        "Ten workspaces": 5 * workspace,
        "2^31 + 2^20 elements": 2**31 + 2**20,
    }
    x = torch.empty(max(counts.values()), dtype=torch.bfloat16, device=context.device)
    allreduce = functools.partial(torch.ops.mylib.car_allreduce_, op="avg", algorithm="two_shot")
    allreduce(x.fill_(2 * context.rank))
    times = common.race(
        {
            name: common.on_clock(functools.partial(allreduce, x[:count]), 1)
            for name, count in counts.items()
        }
    )
    if any((part != 1).any() for part in x.split(2**28)):
        raise RuntimeError("a sum was wrong")
    rows = [
        (name, 2 * count / MIB, times[name] / 1000, 2 * count / times[name] / 1000)
        for name, count in counts.items()
    ]
    grown = context.comm.stats()["workspace_bytes"] - workspace
    return f"{common.where(context)}; the workspace grew by {grown} bytes", rows


def main() -> None:
    where, rows = common.run_once(2, measure)
    print(f"W = 2: {where}\n")
    common.print_table(["Message", "MiB", "Milliseconds", "GB/s"], rows)
