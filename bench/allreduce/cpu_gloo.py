"""Times car_allreduce_ on the CPU beside gloo's all_reduce: bfloat16, two ranks."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bench import common
from bench.common import KIB, MIB
from mylib.testing import Context

TARGETS = {8 * KIB: 10.0, 16 * MIB: 2.0}
CONTENDERS: dict[str, Callable[[torch.Tensor], object]] = {
    "mylib": torch.ops.mylib.car_allreduce_,
    "gloo": dist.all_reduce,
}


def on_clock(call: Callable[[torch.Tensor], object], x: torch.Tensor) -> Callable[[], float]:
    calls = 100 if x.nbytes < MIB else 5

    def measure() -> float:
        # Each call doubles the values, and they stay finite.
        work = x.clone()
        call(work)
        began = time.perf_counter()
        for _ in range(calls):
            call(work)
        return (time.perf_counter() - began) / calls * 1e6

    return measure


@torch.inference_mode()
def measure(context: Context) -> dict[str, Any]:
    times = {}
    for size in TARGETS:
        x, expected = common.make_input(context, size)
        for name, call in CONTENDERS.items():
            call(result := x.clone())
            common.verify(name, result, expected)
        times[size] = common.race({name: on_clock(call, x) for name, call in CONTENDERS.items()})
    return {"where": common.where(context), "times": times, **context.comm.stats()}


def main() -> None:
    result = common.run_once(2, measure, placement="cpu")
    print(f"W = 2: {result['where']}\n\nMicroseconds a call\n")
    rows = [
        (common.size_name(size), times["mylib"], times["gloo"], times["gloo"] / times["mylib"])
        for size, times in result["times"].items()
    ]
    common.print_table(["Size", "mylib", "gloo", "Speed-up"], rows)
    for (name, _, _, ratio), target in zip(rows, TARGETS.values(), strict=True):
        common.print_speedup(name, [ratio], target)
    common.print_workspace(result["workspace_bytes"], 32 * MIB)
