"""Times car_encode and car_decode on a GPU beside a copy, in bytes read and written a second.

The copy is the faster of Tensor.copy_ and an elementwise kernel.
"""

import functools
from collections.abc import Callable

import torch

from bench import common
from mylib.testing import Context

CODECS = ["bf16", "fp8", "int8", "int6", "int4"]
# Far more than a GPU's cache holds.
ELEMENTS = 2**28
TARGET = 0.7

Row = tuple[str, str, float, float, float]


def measure(context: Context) -> tuple[str, list[Row]]:
    ops, rows = torch.ops.mylib, []
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.randn(ELEMENTS, dtype=dtype, device=context.device)
        for codec in CODECS:
            codes = ops.car_encode(x, codec)
            calls: dict[str, Callable[[], torch.Tensor]] = {
                **common.copies_of(x),
                "encode": functools.partial(ops.car_encode, x, codec),
                "decode": functools.partial(ops.car_decode, codes, codec, x.shape, out_dtype=dtype),
            }
            if not (calls["decode"]() - x).norm() < 0.1 * x.norm():
                raise RuntimeError(f"{codec} gave wrong values")
            times = common.race({name: common.in_graph(call, 4) for name, call in calls.items()})
            copy = common.copy_bandwidth(x, times)
            shares = [
                (x.nbytes + codes.nbytes) / times[step] / copy for step in ("encode", "decode")
            ]
            rows.append(
                (str(dtype).removeprefix("torch."), codec, copy / 1e6, shares[0], shares[1])
            )
    return common.where(context), rows


def main() -> None:
    common.require_gpu()
    where, rows = common.run_once(1, measure)
    print(f"{where}\n\nShares of the copy's bandwidth\n")
    common.print_table(["dtype", "Codec", "Copy, TB/s", "Encode", "Decode"], rows)
    common.print_lowest_share(min(min(row[3:]) for row in rows), TARGET)
