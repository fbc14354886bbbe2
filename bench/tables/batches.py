"""Times the exchanges for ranks' own batches beside the calls that TorchRec makes, eagerly:
26 tables of width 128, table-wise, with bags of 8 indices.

The peer is written in plain torch, since FBGEMM's GPU package may be missing. All bags have one
size, so a transposing copy stands for FBGEMM's permutation of the received lengths and indices.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mylib
from bench import common
from mylib.testing import Context

TABLES, ROWS, DIM, BAG, CALLS = 26, 100_000, 128, 8, 5
BATCHES = [32, 256, 2048, 8192]
INDICES, POOLED, CODEC, LOOKUP = "Indices", "Pooled sums", "int8 beside bf16", "int4 lookup"
# Each has its smallest and largest batch, and its target.
TARGETS = {
    INDICES: (256, 8192, 3),
    POOLED: (256, 8192, 1.5),
    CODEC: (256, 8192, 1.6),
    LOOKUP: (32, 2048, 2),
}

_ops = torch.ops.mylib
Pair = tuple[Callable[[], Any], Callable[[], Any]]


class Peer:
    """`tables` has each rank's count of tables."""

    def __init__(self, context: Context, tables: list[int]) -> None:
        group = dist.new_group(backend="nccl" if context.device.type == "cuda" else "gloo")
        assert isinstance(group, dist.ProcessGroup)
        self._group = group
        self._tables, self._own = tables, tables[context.rank]

    def send_indices(self, lengths: Tensor, indices: Tensor, counts: list[int]) -> list[Tensor]:
        """Returns the ends of this rank's bags, and their indices."""
        batch, ranks = len(lengths) // TABLES, len(self._tables)
        theirs = self._swap(lengths.new_tensor(counts), [1] * ranks, [1] * ranks).tolist()
        sizes = [own * batch for own in self._tables], [self._own * batch] * ranks
        lengths, indices = (
            each.view(ranks, self._own, -1).transpose(0, 1).flatten()
            for each in (self._swap(lengths, *sizes), self._swap(indices, counts, theirs))
        )
        return [lengths.cumsum(0), indices]

    def send_sums(self, sums: Tensor) -> Tensor:
        batch, ranks = len(sums) // len(self._tables), len(self._tables)
        sizes = [own * DIM * batch for own in self._tables]
        parts = self._swap(sums.view(-1), [sums.numel() // ranks] * ranks, sizes).split(sizes)
        return torch.cat([part.view(batch, -1) for part in parts], 1)

    def send_back(self, grad: Tensor) -> Tensor:
        parts = [part.reshape(-1) for part in grad.split([own * DIM for own in self._tables], 1)]
        received = [self._own * DIM * len(grad)] * len(parts)
        return self._swap(torch.cat(parts), list(map(len, parts)), received).view(
            -1, self._own * DIM
        )

    def _swap(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = x.new_empty(sum(received))
        dist.all_to_all_single(result, x, received, sent, group=self._group)
        return result


def contenders(
    context: Context, batch: int, peer: Peer, tables: list[int], shards: list[Tensor]
) -> dict[str, Pair]:
    """Each is our call, and the one that it is compared with."""
    ranks, own = context.world_size, len(shards)
    placement = [batch] * ranks, [rank for rank, count in enumerate(tables) for _ in range(count)]
    lengths = torch.full((TABLES * batch,), BAG, device=context.device)
    indices = torch.randint(ROWS, (TABLES * batch * BAG,), device=context.device)
    counts = [count * batch * BAG for count in tables]
    send = functools.partial(
        _ops.car_jagged_alltoall,
        *(lengths, indices, None, *placement, [ROWS] * TABLES, ranks * max(counts)),
    )
    offsets, received, _ = send()
    sums, formats = torch.randn(ranks * batch, own * DIM, device=context.device), ["fused4"] * own

    def there_and_back(**options: str) -> Tensor:
        there = _ops.car_pooled_alltoall(sums, *placement, [DIM] * TABLES, **options)
        return _ops.car_pooled_alltoall(there, *placement, [DIM] * TABLES, reverse=True, **options)

    def look_up() -> Tensor:
        arguments = shards, received, offsets, *placement, [DIM] * TABLES
        return _ops.car_pooled_lookup(*arguments, formats=formats)

    def look_up_and_send() -> Tensor:
        arguments = shards, received, offsets, [0] * own, [ROWS] * own
        local = _ops.car_embedding_bags(*arguments, formats=formats, group_name="alone")
        return peer.send_sums(local)

    pairs: dict[str, Pair] = {
        INDICES: (send, functools.partial(peer.send_indices, lengths, indices, counts)),
        POOLED: (there_and_back, lambda: peer.send_back(peer.send_sums(sums))),
        CODEC: (
            functools.partial(there_and_back, codec="int8", group_name="host"),
            functools.partial(there_and_back, codec="bf16", group_name="host"),
        ),
        LOOKUP: (look_up, look_up_and_send),
    }
    for ours, theirs in zip((offsets[1:], received), pairs[INDICES][1](), strict=True):
        common.verify(INDICES, ours[: len(theirs)], theirs)
    for work in (POOLED, LOOKUP):
        common.verify(work, *(call() for call in pairs[work]))
    return {w: pair for w, pair in pairs.items() if TARGETS[w][0] <= batch <= TARGETS[w][1]}


def measure(context: Context, batches: list[int]) -> dict[str, Any]:
    torch.manual_seed(context.rank)
    tables = [len(part) for part in torch.arange(TABLES).tensor_split(context.world_size)]
    shards = [
        mylib.quantize_table(torch.randn(ROWS, DIM, device=context.device), "fused4")
        for _ in range(tables[context.rank])
    ]
    peer, times = Peer(context, tables), {}
    transport = "host" if context.device.type == "cuda" else "auto"
    with (
        mylib.init(device=context.device, name="host", transport=transport),
        mylib.init(
            store=dist.HashStore(), rank=0, world_size=1, device=context.device, name="alone"
        ),
    ):
        for batch in batches:
            for work, pair in contenders(context, batch, peer, tables, shards).items():
                timers = {side: common.on_clock(call, CALLS) for side, call in enumerate(pair)}
                times[work, batch] = list(common.race(timers).values())
    context.comm.check()
    is_gpu = context.device.type == "cuda"
    return {"where": (common.where_with_nccl if is_gpu else common.where)(context), "times": times}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_world_sizes(parser)
    parser.add_argument("--batches", type=int, nargs="+", choices=BATCHES, default=BATCHES)


def main(world_sizes: list[int], batches: list[int]) -> None:
    ratios: dict[str, list[float]] = {}
    for _, result in common.run_at_each(world_sizes, measure, batches):
        rows = [(*at, *pair) for at, pair in sorted(result["times"].items())]
        common.print_table(["Work", "Samples a rank", "mylib, in microseconds", "Peer"], rows)
        for work, _, ours, theirs in rows:
            ratios.setdefault(work, []).append(theirs / ours)
    for work, each in ratios.items():
        common.print_speedup(work, each, TARGETS[work][2])
