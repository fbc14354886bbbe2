"""What the benchmarks share."""

import argparse
import functools
import itertools
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mylib._timing import (  # noqa: F401
    KIB,
    MIB,
    BetweenGemms,
    calls_in_graph,
    captured,
    gate_after_gemm,
    in_graph,
    make_input,
    on_clock,
    race,
    size_name,
    verify,
    where,
)
from mylib.testing import Context, Ranks, _placement, placement

TIMEOUT = 480


def require_gpu() -> None:
    if placement(1) == "cpu":
        sys.exit("This benchmark needs a GPU.")


def timed_ranks(world_size: int, env: Mapping[str, str] | None = None, **options: Any) -> Ranks:
    return Ranks(world_size, env={**_placement.equal_shares(world_size), **(env or {})}, **options)


def run_once(world_size: int, measure: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Starts ranks with those `options`, runs `measure` on them, and returns rank 0's result."""
    with timed_ranks(world_size, **options) as ranks:
        return ranks.run(measure, *args, timeout=TIMEOUT)[0]


def run_at_each(
    world_sizes: Iterable[int], measure: Callable[..., Any], *args: Any, **options: Any
) -> Iterator[tuple[int, Any]]:
    """Yields each world size with the result of `run_once`, after printing its "where"."""
    for world_size in world_sizes:
        result = run_once(world_size, measure, *args, **options)
        print(f"W = {world_size}: {result['where']}", flush=True)
        yield world_size, result


def where_with_nccl(context: Context) -> str:
    over_sockets = context.placement != "own-gpu" and not _placement.nccl_shares_gpus()
    limit = f", NCCL_MAX_CTAS={ctas}" if (ctas := os.environ.get("NCCL_MAX_CTAS")) else ""
    return f"{where(context)}; NCCL over {'sockets' if over_sockets else 'peer memory'}{limit}"


def add_world_sizes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world-sizes", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4, 8])


def compiling_for(batches: Sequence[int]) -> Iterator[int]:
    """Yields the batches, the largest first. Inductor tunes a kernel of dynamic shapes for its
    first call, so few tokens and many each get a compilation of their own."""
    for has_many, some in itertools.groupby(sorted(batches, reverse=True), lambda size: size > 64):
        torch.compiler.reset()
        torch.compiler.config.cache_key_tag = f"many tokens: {has_many}"
        yield from some


def copies_of(x: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """Contenders for `copy_bandwidth`."""
    return {
        "copy": functools.partial(torch.empty_like(x).copy_, x),
        "kernel copy": functools.partial(torch.neg, x, out=torch.empty_like(x)),
    }


def copy_bandwidth(x: torch.Tensor, times: Mapping[str, float]) -> float:
    """Of the faster, in bytes read and written a microsecond."""
    return 2 * x.nbytes / min(times["copy"], times["kernel copy"])


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |")
    print()


def print_speedup(what: str, ratios: Sequence[float], target: float) -> None:
    mean = statistics.geometric_mean(ratios)
    print(
        f"{what}: {mean:.2f}x; the target of {target}x is {'met' if mean >= target else 'MISSED'}"
    )


def print_worst(what: str, ratios: Sequence[float], limit: float) -> None:
    below = sum(ratio < limit for ratio in ratios)
    verdict = f"MISSED at {below} of {len(ratios)} points" if below else "met"
    print(f"{what}: {min(ratios):.2f}x at worst; the limit of {limit}x is {verdict}")


def print_limit(what: str, ratios: Sequence[float], limit: float) -> None:
    """For ratios of our time to another, which must stay low."""
    mean = statistics.geometric_mean(ratios)
    print(f"{what}: {mean:.2f}x; the limit of {limit}x is {'met' if mean <= limit else 'MISSED'}")


def print_hung(names: Sequence[str]) -> None:
    if names:
        print(f"These forms hung, and the figures below lack them: {'; '.join(names)}", flush=True)


def print_lowest_share(lowest: float, target: float) -> None:
    verdict = "met" if lowest >= target else "MISSED"
    print(f"The lowest is {lowest:.0%}; the target of {target:.0%} is {verdict}")


def print_workspace(size: int, limit: int) -> None:
    verdict = "met" if size <= limit else "MISSED"
    print(f"Workspace: {size / MIB:.1f} MiB a rank; the limit of {size_name(limit)} is {verdict}")
