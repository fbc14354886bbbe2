"""Times car_allreduce_rmsnorm beside FlashInfer's fused kernel, and beside car_allreduce with a
compiled norm: bfloat16, in CUDA graphs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mylib
from bench import common
from bench.peers import flashinfer_peer
from mylib._bench import symmetric
from mylib.testing import Context, Ranks

WIDTHS = [4096, 8192]
FEW = [1, 2, 4, 8, 16, 32, 64]
MANY = [128, 256, 512, 1024, 2048]
EPS = 1e-5
OURS = ["mylib", "To FP8", "Unfused"]

Call = Callable[[], tuple[Tensor, ...]]


def add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    sums = x + residual
    return torch.nn.functional.rms_norm(sums, weight.shape, weight, EPS), sums


def our_calls(x: Tensor, residual: Tensor, weight: Tensor, compiled: Any) -> dict[str, Call]:
    ops, name = torch.ops.mylib, {"group_name": "bench"}
    # One kernel for each width, since compiling one for each size would take minutes.
    torch._dynamo.maybe_mark_dynamic(residual, 0)

    def unfused() -> tuple[Tensor, Tensor]:
        sums = ops.car_allreduce(x, **name)
        torch._dynamo.maybe_mark_dynamic(sums, 0)
        return compiled(sums, residual, weight)

    fused = [
        functools.partial(op, x, residual, weight, EPS, **name)
        for op in (ops.car_allreduce_rmsnorm, ops.car_allreduce_rmsnorm_fp8)
    ]
    return dict(zip(OURS, [*fused, unfused], strict=True))


def verify(name: str, results: tuple[Tensor, ...], expected: tuple[Tensor, Tensor]) -> None:
    common.verify(name, results[-1], expected[1].bfloat16())
    fp8 = len(results) == 3
    normed = results[0].float() * (results[1] if fp8 else 1)
    torch.testing.assert_close(normed, expected[0], rtol=2**-3 if fp8 else 2**-7, atol=1e-3)


def measure(context: Context) -> dict[str, Any]:
    largest = 2 * max(WIDTHS) * max(MANY)
    # Raised, so that every size runs on the custom kernels.
    comm = mylib.init(name="bench", max_bytes=largest)
    peer = flashinfer_peer.FlashInfer(context, largest)
    compiled = torch.compile(add_and_normalize, dynamic=False)
    times = {}
    for width, rows in itertools.product(WIDTHS, FEW + MANY):
        x, sums = (each.view(rows, width) for each in common.make_input(context, 2 * rows * width))
        residual, weight = sums.flip(1), torch.linspace(0.5, 1.5, width).to(x)
        expected = add_and_normalize(sums.float(), residual.float(), weight.float())
        calls = our_calls(x, residual, weight, compiled) | peer.norms(x, residual, weight, EPS)
        for name, call in calls.items():
            verify(name, call(), expected)
        count = common.calls_in_graph(x.nbytes)
        times[width, rows] = common.race(
            {name: common.in_graph(call, count) for name, call in calls.items()}
        )
    comm.check()
    return {"where": common.where(context), "times": times}


def main() -> None:
    common.require_gpu()
    flashinfer_peer.build()
    table = []
    for world_size in (2, 4, 8):
        with Ranks(world_size, env=symmetric.ENVIRONMENT) as ranks:
            result = ranks.run(measure, timeout=common.TIMEOUT)[0]
        print(f"W = {world_size}: {result['where']}", flush=True)
        for (width, rows), times in result["times"].items():
            ours = [times.pop(name) for name in OURS]
            best = min(times, key=times.get)
            table.append((world_size, width, rows, *ours, times[best], best, times[best] / ours[0]))
    print("\nMicroseconds a call\n")
    common.print_table(
        ["W", "Hidden", "Tokens", *OURS, "FlashInfer", "Its best", "Speed-up"], table
    )
    for sizes, target in [(FEW, 1.25), (MANY, 1.5)]:
        ratios = [row[-1] for row in table if row[2] in sizes]
        common.print_speedup(f"{sizes[0]} to {sizes[-1]} tokens", ratios, target)
    common.print_worst("Beside the unfused form", [row[5] / row[3] for row in table], 1)
