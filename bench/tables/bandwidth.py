"""Times car_embedding_bags on one GPU alone beside a copy, in bytes read and written a second.

The copy is the faster of Tensor.copy_ and an elementwise kernel.
"""

from collections.abc import Callable

import torch

from bench import common
from bench.tables.shards import BAG, FORMATS, ROWS, TABLES, Shards
from mylib.testing import Context

BATCH = 8192
TARGET = 0.6

Row = tuple[str, float, float, float]


def measure(context: Context) -> tuple[str, list[Row]]:
    indices = torch.randint(ROWS, (TABLES, BATCH, BAG), device=context.device)
    x = torch.randn(2**28, device=context.device)
    rows = []
    for format in FORMATS:
        shards = Shards(context, format)
        calls: dict[str, Callable[[], torch.Tensor]] = {
            **common.copies_of(x),
            "lookup": shards.our_lookup(indices),
        }
        expected = torch.cat(shards.torchs_lookups(indices)(), 1)
        torch.testing.assert_close(calls["lookup"](), expected, rtol=1e-4, atol=1e-4)
        times = common.race({name: common.in_graph(call, 4) for name, call in calls.items()})
        copy = common.copy_bandwidth(x, times)
        read = indices.numel() * shards.tables[0].shape[1] + indices.nbytes + TABLES * BATCH * 8
        ours = (read + expected.nbytes) / times["lookup"]
        rows.append((format, times["lookup"], copy / 1e6, ours / copy))
    return common.where(context), rows


def main() -> None:
    common.require_gpu()
    where, rows = common.run_once(1, measure)
    print(f"{where}\n")
    common.print_table(["Format", "Microseconds", "Copy, TB/s", "Share of that"], rows)
    common.print_lowest_share(min(row[-1] for row in rows), TARGET)
