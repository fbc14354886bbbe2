"""Times how long an eager call on a GPU keeps the host, beside Tensor.add_."""

import time
from collections.abc import Callable
from typing import Any

import torch

from bench import common
from mylib.testing import Context

# Few enough for CUDA's queue, so that the host never waits for the GPU.
CALLS = 500
TARGET = 1.5


def on_host(call: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        elapsed = time.perf_counter() - began
        torch.cuda.synchronize()
        return elapsed / CALLS * 1e6

    return measure


def measure(context: Context) -> dict[str, Any]:
    allreduce, allreduce_ = torch.ops.mylib.car_allreduce, torch.ops.mylib.car_allreduce_

    def zeros() -> torch.Tensor:
        return torch.zeros(4096, dtype=torch.bfloat16, device=context.device)

    def race(ours: Callable[[], object], theirs: Callable[[], object]) -> list[float]:
        return list(common.race({"ours": on_host(ours), "theirs": on_host(theirs)}).values())

    times = {}
    with torch.inference_mode():
        x, y = zeros(), zeros()
        times["In place, inference mode"] = race(lambda: allreduce_(x), lambda: x.add_(y))
        times["Out of place, inference mode"] = race(lambda: allreduce(x), lambda: x.add(y))
    x, y = zeros(), zeros()
    times["In place, grad mode"] = race(lambda: allreduce_(x), lambda: x.add_(y))
    x.requires_grad_()
    times["Out of place, recording a gradient"] = race(lambda: allreduce(x), lambda: x.add(y))
    context.comm.check()
    return {"where": common.where(context), "times": times}


def main() -> None:
    common.require_gpu()
    result = common.run_once(2, measure)
    print(f"W = 2, 8 KiB: {result['where']}\n\nMicroseconds of host time a call\n")
    rows = [(name, ours, theirs, ours / theirs) for name, (ours, theirs) in result["times"].items()]
    common.print_table(["Call", "mylib", "add_ or add", "Ratio"], rows)
    name, _, _, ratio = rows[0]
    print(
        f"{name}: {ratio:.2f}x; the limit of {TARGET}x is {'met' if ratio <= TARGET else 'MISSED'}"
    )
