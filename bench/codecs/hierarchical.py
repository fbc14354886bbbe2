"""Times the hierarchical allreduce of 16 MiB with int8 and with bf16, and NCCL's own. Four ranks
are told that they are on two hosts."""

import functools
import os

import torch

import mylib
from bench import common
from mylib.testing import Context

SIZE = 16 * common.MIB
ERRORS = {"none": 0.01, "bf16": 0.01, "int8": 0.015}


def measure(context: Context) -> tuple[str, dict[str, float]]:
    os.environ["MYLIB_HOST_ID"] = f"host{context.rank // 2}"
    comm = mylib.init(name="bench")
    x, exact = common.make_input(context, SIZE)
    contenders = {}
    for codec, error in ERRORS.items():
        call = functools.partial(torch.ops.mylib.car_allreduce, x, codec=codec, group_name="bench")
        if comm.explain(x, codec=codec).route != ("nccl" if codec == "none" else "hierarchical"):
            raise RuntimeError(f"codec {codec} takes another route")
        if not (call() - exact).float().norm() <= error * exact.float().norm():
            raise RuntimeError(f"codec {codec} gave a wrong sum")
        contenders[codec] = common.on_clock(call, 3)
    times = common.race(contenders)
    comm.check()
    return common.where(context), times


def main() -> None:
    common.require_gpu()
    where, times = common.run_once(4, measure)
    print(f"2 x 2 ranks: {where}\n\nMicroseconds a call\n")
    common.print_table(["NCCL's allreduce", "bf16", "int8"], [list(times.values())])
    common.print_speedup("int8 over bf16", [times["bf16"] / times["int8"]], 1.6)
