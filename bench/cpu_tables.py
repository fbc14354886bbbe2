"""Times car_embedding_bags on the CPU beside PyTorch's quantized bags and gloo: two ranks."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import common
import mylib
from mylib.testing import Context, Ranks

TABLES, ROWS, DIM, BAG = 26, 2**20, 128, 20
BATCHES = [256, 2048]
FORMATS = {"fused8": "byte", "fused4": "4bit"}
TARGET = 1.5


def zipf_indices(batch: int) -> Tensor:
    """By table, sample and place in the bag. Exponent 1, with the popular rows spread out."""
    generator = torch.Generator().manual_seed(batch)
    popularity = (ROWS ** torch.rand(TABLES, batch, BAG, generator=generator)).long() - 1
    return torch.randperm(ROWS, generator=generator)[popularity]


def on_clock(call: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        for _ in range(3):
            call()
        return (time.perf_counter() - began) / 3 * 1e3

    return measure


def race(context: Context, shards: list[Tensor], format: str, batch: int) -> dict[str, float]:
    indices, share = zipf_indices(batch), len(shards[0])
    begin = context.rank * share
    offsets = torch.arange(0, indices.numel() + 1, BAG)
    layout = ([begin] * TABLES, [ROWS] * TABLES)

    def ours() -> Tensor:
        return torch.ops.mylib.car_embedding_bags(
            shards, indices.view(-1), offsets, *layout, formats=[format] * TABLES
        )

    # The peer is given its own rows' indices, picked out beforehand.
    own = (indices >= begin) & (indices < begin + share)
    picked = [
        (table[mask] - begin, mask.sum(1).cumsum(0) - mask.sum(1))
        for table, mask in zip(indices, own, strict=True)
    ]
    bag = getattr(torch.ops.quantized, f"embedding_bag_{FORMATS[format]}_rowwise_offsets")

    def lookups() -> Tensor:
        return torch.cat([bag(shard, *its) for shard, its in zip(shards, picked, strict=True)], 1)

    def theirs() -> Tensor:
        dist.all_reduce(pooled := lookups())
        return pooled

    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-4)
    calls = {"mylib": ours, "peer": theirs, "lookups": lookups}
    return common.race({name: on_clock(call) for name, call in calls.items()})


@torch.inference_mode()
def measure(context: Context, format: str) -> dict[int, dict[str, float]]:
    torch.manual_seed(context.rank)
    rows = mylib.quantize_table(torch.randn(ROWS // context.world_size, DIM), format)
    shards = [rows.roll(table, 0) for table in range(TABLES)]
    return {batch: race(context, shards, format, batch) for batch in BATCHES}


def main() -> None:
    rows = []
    with Ranks(2, placement="cpu") as ranks:
        for format in FORMATS:
            for batch, times in ranks.run(measure, format, timeout=common.TIMEOUT)[0].items():
                ratio = times["peer"] / times["mylib"]
                rows.append((format, batch, times["mylib"], times["peer"], times["lookups"], ratio))
    print(f"W = 2: CPU processes, torch {torch.__version__}\n\nMilliseconds a call\n")
    common.print_table(["Format", "Batch", "mylib", "Peer", "Its lookups", "Speed-up"], rows)
    common.print_speedup("The lowest", [min(row[-1] for row in rows)], TARGET)


if __name__ == "__main__":
    main()
