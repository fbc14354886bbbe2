"""Times allgather, reduce-scatter and all-to-all: small ones beside our allreduce of the whole
tensor, and large ones beside torch.distributed's."""

import functools
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from bench import common
from bench.common import KIB, MIB
from mylib.testing import Context

SMALL = [8 * KIB, 64 * KIB, 256 * KIB]
LARGE = [16 * MIB, 64 * MIB]
NAMES = ["allgather", "reducescatter", "alltoall"]

Calls = dict[str, Callable[[], Tensor]]
Times = dict[int, dict[str, float]]


def ours(context: Context, x: Tensor) -> Calls:
    ops, ranks = torch.ops.mylib, context.world_size
    return {
        "allgather": functools.partial(ops.car_allgather, x.chunk(ranks)[context.rank], ranks),
        "reducescatter": functools.partial(ops.car_reducescatter, x, ranks),
        "alltoall": functools.partial(ops.car_alltoall, x),
    }


def torchs(context: Context, x: Tensor, group: dist.ProcessGroup) -> Calls:
    own = x.chunk(context.world_size)[context.rank]

    def into(function: Callable[..., object], like: Tensor, given: Tensor) -> Callable[[], Tensor]:
        output = torch.empty_like(like)

        def call() -> Tensor:
            function(output, given, group=group)
            return output

        return call

    return {
        "allgather": into(dist.all_gather_into_tensor, x, own),
        "reducescatter": into(dist.reduce_scatter_tensor, own, x),
        "alltoall": into(dist.all_to_all_single, x, x),
    }


def measure(context: Context, sizes: list[int]) -> tuple[str, Times]:
    group, twin = (dist.new_group(backend="nccl") for _ in range(2))
    assert isinstance(group, dist.ProcessGroup)
    assert isinstance(twin, dist.ProcessGroup)
    times = {}
    for size in sizes:
        x, _ = common.make_input(context, size)
        own, theirs = ours(context, x), torchs(context, x, group)
        for name in NAMES:
            common.verify(name, own[name](), theirs[name]())
        if size in SMALL:
            own["allreduce"] = functools.partial(torch.ops.mylib.car_allreduce, x)
            calls = common.calls_in_graph(size)
            contenders = {name: common.in_graph(call, calls) for name, call in own.items()}
        else:
            own |= {f"torch's {name}": call for name, call in theirs.items()}
            own |= {f"twin {name}": call for name, call in torchs(context, x, twin).items()}
            contenders = {name: common.on_clock(call, 3) for name, call in own.items()}
        times[size] = common.race(contenders)
    context.comm.check()
    for each in (group, twin):
        dist.destroy_process_group(each)
    return common.where(context), times


def report(results: dict[int, Times], sizes: list[int], peers: list[str], limit: float) -> None:
    rows, ratios = [], []
    columns = list(dict.fromkeys(NAMES + peers))
    for world_size, by_size in results.items():
        for size in (size for size in sizes if size in by_size):
            times = by_size[size]
            rows.append([world_size, common.size_name(size), *(times[name] for name in columns)])
            ratios += [times[name] / times[peer] for name, peer in zip(NAMES, peers, strict=True)]
    common.print_table(["W", "Whole tensor", *columns], rows)
    over = sum(ratio > limit for ratio in ratios)
    verdict = f"MISSED at {over} of {len(ratios)} points" if over else "met"
    print(f"{statistics.geometric_mean(ratios):.2f}x as long, and {max(ratios):.2f}x at worst;")
    print(f"the limit of {limit}x is {verdict}\n")


def main() -> None:
    common.require_gpu()
    results = {}
    for world_size, sizes in {2: SMALL + LARGE, 4: SMALL + LARGE, 8: SMALL}.items():
        where, results[world_size] = common.run_once(world_size, measure, sizes)
        print(f"W = {world_size}: {where}", flush=True)
    print("\nMicroseconds a call\n")
    report(results, SMALL, ["allreduce"] * len(NAMES), 1.1)
    report(results, LARGE, [f"torch's {name}" for name in NAMES], 1.05)
    noise = [
        times[f"twin {name}"] / times[f"torch's {name}"]
        for by_size in results.values()
        for size, times in by_size.items()
        for name in NAMES
        if size in LARGE
    ]
    print(f"Torch's second group takes {min(noise):.2f}x to {max(noise):.2f}x the first's time")
