"""Times what the "car" backend adds to an allreduce on the host, beside the bare operator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import common
from host_time import CALLS, on_host
from mylib.testing import Context, Ranks

LIMIT = 10.0
BARE = "The operator"


def measure(context: Context) -> dict[str, Any]:
    group: Any = dist.new_group(backend="car")
    x = torch.zeros(4096, dtype=torch.bfloat16, device=context.device)
    options = dist.AllreduceOptions()
    options.asyncOp = False
    all_reduce: Any = dist.all_reduce
    operator = torch.ops.mylib.car_allreduce_
    calls: dict[str, Callable[[], object]] = {
        BARE: lambda: operator(x),
        "group.allreduce": lambda: group.allreduce([x], options),
        "dist.all_reduce": lambda: all_reduce(x, group=group),
        "With async_op, and wait": lambda: all_reduce(x, group=group, async_op=True).wait(),
    }
    # The backend skips autograd, as this mode lets the operator do.
    with torch.inference_mode():
        timers = {
            name: on_host(call) if x.is_cuda else common.on_clock(call, CALLS)
            for name, call in calls.items()
        }
        times = common.race(timers)
    dist.barrier(group)
    return {"where": common.where(context), "times": times}


def main() -> None:
    with Ranks(2) as ranks:
        result = ranks.run(measure, timeout=common.TIMEOUT)[0]
    print(f"W = 2, 8 KiB: {result['where']}\n\nMicroseconds of host time a call\n")
    rows = []
    for name, time in result["times"].items():
        added = time - result["times"][BARE]
        rows.append((name, time, added, "met" if added <= LIMIT else "MISSED"))
    common.print_table(["Call", "Time", "Added", f"Limit of {LIMIT:g}"], rows)


if __name__ == "__main__":
    main()
