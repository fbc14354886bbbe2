"""Times car_moe_allreduce_rmsnorm beside FlashInfer's and SGLang's fused kernels, and beside a
compiled gather with their fused norms or ours after it: bfloat16, top 8, in CUDA graphs."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mylib
from bench import common
from bench.fusions.llama import EPS, noise
from bench.peers import flashinfer_peer, sglang_peer
from bench.peers.guard import Guarded
from bench.peers.sglang_peer import SGLANG
from mylib._bench import symmetric
from mylib.testing import Context

WIDTHS = [4096, 7168]
FEW, MANY = [1, 8, 32, 64], [128, 512, 2048]
CHOICES = 8
OURS, UNFUSED, FLASHINFER, GATHERED = "mylib", "Unfused", "FlashInfer", "Gather, peer's norm"
SUM, UNFUSED_SUM = "No norm", "No norm, unfused"
COLUMNS = [OURS, UNFUSED, FLASHINFER, SGLANG, GATHERED, SUM, UNFUSED_SUM]

Call = Callable[[], Any]


def gather(outputs: Tensor, rows: Tensor, weights: Tensor, shared: Tensor, result: Tensor) -> None:
    """Written term by term, since a reduction with dynamic shapes compiles to a slower kernel."""
    result.copy_(sum(weights[:, k, None] * outputs[rows[:, k]] for k in range(CHOICES)) + shared)


def race(tokens: int, width: int, peers: dict[str, Any], compiled: Any) -> dict[str, float]:
    """Returns the best time of each column, or infinity."""
    ops, name = torch.ops.mylib, {"group_name": "bench"}
    rows = torch.randperm(tokens * CHOICES, device="cuda").int().view(tokens, CHOICES)
    weights = noise(tokens, CHOICES).float().softmax(1)
    experts = noise(tokens * CHOICES, width), rows, weights, noise(tokens, width)
    x, gain = noise(tokens, width), torch.linspace(0.5, 1.5, width).to(experts[0])
    norm = gain.flip(0).repeat(tokens, 1), gain, EPS
    for tensor in (*experts, x):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def after_gather(call: Call) -> Call:
        return lambda: (compiled(*experts, x), call())[1]

    sums: dict[str, Call] = {
        SUM: lambda: ops.car_moe_allreduce(*experts, **name),
        UNFUSED_SUM: after_gather(lambda: ops.car_allreduce(x, **name)),
    }
    calls: dict[tuple[str, str], Call] = {
        (OURS, ""): lambda: ops.car_moe_allreduce_rmsnorm(*experts, *norm, **name),
        (UNFUSED, ""): after_gather(lambda: ops.car_allreduce_rmsnorm(x, *norm, **name)),
    }
    for maker, library in peers.items():
        for form, call in library.experts(experts, *norm).items():
            calls[maker, f"{maker}, {form}"] = call
        for form, call in library.norms(x, *norm).items() if tokens in MANY else ():
            calls[GATHERED, f"{maker}, {form}"] = after_gather(call)
    expected, count = calls[UNFUSED, ""]()[0].float(), common.calls_in_graph(CHOICES * x.nbytes)
    timers = {(column, ""): common.in_graph(call, count) for column, call in sums.items()}
    for (column, form), call in calls.items():
        library, label = peers.get(form.partition(",")[0]), f"{form}, {tokens} x {width}"
        if (results := library.result_of(label, call) if library else call()) is None:
            continue
        if not (results[0] - expected).norm() < 0.02 * expected.norm():
            raise RuntimeError(f"{column} gave a wrong result: {label}")
        timer = common.in_graph(call, count)
        timers[column, form] = library.guarded(label, timer) if library else timer
    times = common.race(timers).items()
    return {
        column: min((time for key, time in times if key[0] == column), default=math.inf)
        for column in COLUMNS
    }


def measure(context: Context, batches: list[int], with_sglang: bool) -> dict[str, Any]:
    largest = 2 * max(WIDTHS) * max(batches)
    torch.manual_seed(context.rank)
    peers: dict[str, Guarded] = {FLASHINFER: flashinfer_peer.FlashInfer(context, largest)}
    if with_sglang:
        peers[SGLANG] = sglang_peer.Sglang(context, 2 * largest)
    compiled = torch.compile(gather, dynamic=False)
    # max_bytes is raised, so that every size runs on the custom kernels.
    with mylib.init(name="bench", max_bytes=largest) as comm:
        times = {
            (width, tokens): race(tokens, width, peers, compiled)
            for tokens in common.compiling_for(batches)
            for width in WIDTHS
        }
        comm.check()
    hung = sorted(form for peer in peers.values() for form in peer.hung)
    return {"where": common.where(context), "times": dict(sorted(times.items())), "hung": hung}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_world_sizes(parser)
    parser.add_argument("--tokens", type=int, nargs="+", choices=FEW + MANY, default=FEW + MANY)


def main(world_sizes: list[int], tokens: list[int]) -> None:
    common.require_gpu()
    flashinfer_peer.build()
    with_sglang = sglang_peer.build()
    points: dict[tuple[int, ...], dict[str, float]] = {}
    for world_size, result in common.run_at_each(
        world_sizes, measure, tokens, with_sglang, env=symmetric.ENVIRONMENT
    ):
        common.print_hung(result["hung"])
        points |= {(world_size, *at): times for at, times in result["times"].items()}
    print("\nMicroseconds a call\n")
    common.print_table(
        ["W", "Hidden", "Tokens", *COLUMNS], [(*at, *each.values()) for at, each in points.items()]
    )
    for sizes, target in [(FEW, 1.2), (MANY, 1.3)]:
        ratios = [
            min(times[FLASHINFER], times[SGLANG], times[GATHERED]) / times[OURS]
            for at, times in points.items()
            if at[2] in sizes
        ]
        if ratios := list(filter(math.isfinite, ratios)):
            common.print_speedup(f"{sizes[0]} to {sizes[-1]} tokens", ratios, target)
    for ours, unfused in [(OURS, UNFUSED), (SUM, UNFUSED_SUM)]:
        ratios = [times[unfused] / times[ours] for times in points.values()]
        common.print_worst(f"{ours}, beside its unfused form", ratios, 0.97)
