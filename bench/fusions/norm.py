"""Times car_allreduce_rmsnorm beside FlashInfer's and SGLang's fused kernels, and beside
car_allreduce with a compiled norm: bfloat16, in CUDA graphs."""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mylib
from bench import common
from bench.peers import flashinfer_peer, sglang_peer
from bench.peers.sglang_peer import SGLANG
from mylib._bench import symmetric
from mylib.testing import Context

WIDTHS = [4096, 8192]
FEW = [1, 2, 4, 8, 16, 32, 64]
MANY = [128, 256, 512, 1024, 2048]
EPS = 1e-5
OURS = ["mylib", "To FP8", "Unfused"]
FLASHINFER = "FlashInfer"
TARGETS = [(FLASHINFER, FEW, 1.25), (FLASHINFER, MANY, 1.5), (SGLANG, FEW[:-1], 1.1)]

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


def measure(
    context: Context, widths: list[int], tokens: list[int], with_sglang: bool
) -> dict[str, Any]:
    largest = 2 * max(widths) * max(tokens)
    # Raised, so that every size runs on the custom kernels.
    comm = mylib.init(name="bench", max_bytes=largest)
    peers: dict[str, Any] = {FLASHINFER: flashinfer_peer.FlashInfer(context, largest)}
    if with_sglang:
        peers[SGLANG] = sglang_peer.Sglang(context, 2 * largest)
    compiled = torch.compile(add_and_normalize, dynamic=False)
    times = {}
    for width, rows in ((width, rows) for rows in common.compiling_for(tokens) for width in widths):
        x, sums = (each.view(rows, width) for each in common.make_input(context, 2 * rows * width))
        residual, weight = sums.flip(1), torch.linspace(0.5, 1.5, width).to(x)
        expected = add_and_normalize(sums.float(), residual.float(), weight.float())
        calls = our_calls(x, residual, weight, compiled)
        for name, call in calls.items():
            verify(name, call(), expected)
        count = common.calls_in_graph(x.nbytes)
        timers = {name: common.in_graph(call, count) for name, call in calls.items()}
        for maker, peer in peers.items():
            for form, call in peer.norms(x, residual, weight, EPS).items():
                name = f"{maker}, {form}, {rows} x {width}"
                if (results := peer.result_of(name, call)) is not None:
                    verify(name, results, expected)
                    timers[name] = peer.guarded(name, common.in_graph(call, count))
        times[width, rows] = common.race(timers)
    comm.check()
    hung = sorted(form for peer in peers.values() for form in peer.hung)
    return {"where": common.where(context), "times": dict(sorted(times.items())), "hung": hung}


def fastest(times: dict[str, float]) -> dict[str, float]:
    """Gives our times, and each peer's best, which is infinite where it has no kernel."""
    return {name: times[name] for name in OURS} | {
        peer: min((time for name, time in times.items() if name.startswith(peer)), default=math.inf)
        for peer in (FLASHINFER, SGLANG)
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_world_sizes(parser)
    parser.add_argument("--widths", type=int, nargs="+", choices=WIDTHS, default=WIDTHS)
    parser.add_argument("--tokens", type=int, nargs="+", choices=FEW + MANY, default=FEW + MANY)


def main(world_sizes: list[int], widths: list[int], tokens: list[int]) -> None:
    common.require_gpu()
    flashinfer_peer.build()
    with_sglang = sglang_peer.build()
    points: dict[tuple[int, ...], dict[str, float]] = {}
    for world_size, result in common.run_at_each(
        world_sizes, measure, widths, tokens, with_sglang, env=symmetric.ENVIRONMENT
    ):
        common.print_hung(result["hung"])
        points |= {(world_size, *at): fastest(times) for at, times in result["times"].items()}
    print("\nMicroseconds a call\n")
    common.print_table(
        ["W", "Hidden", "Tokens", *OURS, FLASHINFER, SGLANG],
        [(*point, *times.values()) for point, times in points.items()],
    )
    for peer, sizes, target in TARGETS:
        ratios = [times[peer] / times["mylib"] for at, times in points.items() if at[2] in sizes]
        if ratios := list(filter(math.isfinite, ratios)):
            common.print_speedup(f"{sizes[0]} to {sizes[-1]} tokens, {peer}", ratios, target)
    unfused = [times["Unfused"] / times["mylib"] for times in points.values()]
    common.print_worst("Beside the unfused form", unfused, 0.97)
