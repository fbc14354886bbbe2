"""Times an allreduce on the host: the "car" backend beside the bare operator, and NCCL or gloo."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bench import common
from bench.allreduce.host_time import CALLS, on_host
from mylib.testing import Context

ADDED_LIMIT = 10.0
"""Microseconds that a call without async_op may add to the operator."""
ASYNC_LIMIT = 1.5
"""On a GPU, how many times as long as NCCL's an asynchronous call may take."""
BARE, ASYNC = "The operator", "With async_op, and wait"


def calls_on(group: Any, x: torch.Tensor) -> dict[str, Callable[[], object]]:
    options = dist.AllreduceOptions()
    options.asyncOp = False
    all_reduce: Any = dist.all_reduce
    return {
        "group.allreduce": lambda: group.allreduce([x], options),
        "dist.all_reduce": lambda: all_reduce(x, group=group),
        ASYNC: lambda: all_reduce(x, group=group, async_op=True).wait(),
    }


def measure(context: Context) -> dict[str, Any]:
    peer = "nccl" if context.device.type == "cuda" else "gloo"
    groups: dict[str, Any] = {name: dist.new_group(backend=name) for name in ("car", peer)}
    x = torch.zeros(4096, dtype=torch.bfloat16, device=context.device)
    operator = torch.ops.mylib.car_allreduce_
    calls: dict[tuple[str, str], Callable[[], object]] = {("car", BARE): lambda: operator(x)}
    for backend, group in groups.items():
        calls |= {(backend, name): call for name, call in calls_on(group, x).items()}
    # The backend skips autograd, as this mode lets the operator do.
    with torch.inference_mode():
        timers = {
            key: on_host(call) if x.is_cuda else common.on_clock(call, CALLS)
            for key, call in calls.items()
        }
        times = common.race(timers)
    dist.barrier(groups["car"])
    return {"where": common.where(context), "peer": peer, "times": times}


def main() -> None:
    result = common.run_once(2, measure)
    times, peer = result["times"], result["peer"]
    bare = times.pop(("car", BARE))
    print(f"W = 2, 8 KiB: {result['where']}\n\nMicroseconds of host time a call")
    print(f"{BARE}: {bare:.1f}\n")
    rows = []
    for name in (name for backend, name in times if backend == "car"):
        ours, theirs = times["car", name], times[peer, name]
        if name == ASYNC and peer == "nccl":
            limit, is_met = f"{ASYNC_LIMIT:g} times NCCL's", ours <= ASYNC_LIMIT * theirs
        else:
            limit, is_met = f"{ADDED_LIMIT:g} added", ours - bare <= ADDED_LIMIT
        rows.append((name, ours, ours - bare, theirs, f"{limit}: {'met' if is_met else 'MISSED'}"))
    common.print_table(["Call", '"car"', "Added", f'"{peer}"', "Limit"], rows)
