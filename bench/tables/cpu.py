"""Times car_embedding_bags on the CPU beside PyTorch's quantized bags and gloo: two ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from bench import common
from bench.tables.shards import BATCHES, FORMATS, Shards, zipf_indices
from mylib.testing import Context, Ranks

TARGET = 1.5


def race(shards: Shards, batch: int) -> dict[str, float]:
    indices = zipf_indices(batch)
    ours, each_table = shards.our_lookup(indices), shards.torchs_lookups(indices)

    def lookups() -> Tensor:
        return torch.cat(each_table(), 1)

    def theirs() -> Tensor:
        dist.all_reduce(pooled := lookups())
        return pooled

    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-4)
    calls = {"mylib": ours, "peer": theirs, "lookups": lookups}
    times = common.race({name: common.on_clock(call, 3) for name, call in calls.items()})
    return {name: time / 1000 for name, time in times.items()}


@torch.inference_mode()
def measure(context: Context, format: str) -> dict[int, dict[str, float]]:
    shards = Shards(context, format)
    return {batch: race(shards, batch) for batch in BATCHES}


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
