"""Times car_allreduce_rmsnorm_quant beside our fused norm that is followed by torchao's compiled
quantization: bfloat16, with linear scales, in CUDA graphs."""

import argparse
import functools
from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import mylib
from bench import common
from bench.fusions.llama import EPS, noise
from mylib.testing import Context

WIDTH = 4096
TOKENS = [1, 8, 64, 512, 2048]
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8_ue8m0"]


def quantize(normed: Tensor, format: str, inverse_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scales and the codes."""
    if format == "nvfp4":
        return nvfp4_tensor.nvfp4_quantize(normed, 16, inverse_scale)
    dtype = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    size = 128 if format == "fp8_ue8m0" else 32
    return mx_tensor.to_mx(normed, dtype, size, mx_tensor.ScaleCalculationMode.RCEIL)


def race(format: str, tokens: int, compiled: Any) -> dict[str, float]:
    ops, name = torch.ops.mylib, {"group_name": "bench"}
    x, gain = noise(tokens, WIDTH), torch.linspace(0.5, 1.5, WIDTH).to("cuda", torch.bfloat16)
    norm = x, gain.flip(0).repeat(tokens, 1), gain, EPS
    scale, inverse = torch.tensor([64, 1 / 64], device="cuda")

    def unfused() -> tuple[Tensor, Tensor]:
        normed, _ = ops.car_allreduce_rmsnorm(*norm, **name)
        torch._dynamo.maybe_mark_dynamic(normed, 0)
        return compiled(normed, format, inverse)

    fused = functools.partial(
        ops.car_allreduce_rmsnorm_quant,
        *(*norm, None, scale if format == "nvfp4" else None),
        format=format,
        **name,
    )
    ours, theirs = (codes.flatten().view(torch.uint8) for codes in (fused()[0], unfused()[1]))
    # A compiled logarithm or division may round otherwise.
    if (ours != theirs).float().mean() > 0.02:
        raise RuntimeError(f"the two forms of {format} differ for {tokens} tokens")
    count = common.calls_in_graph(x.nbytes)
    return common.race(
        {"mylib": common.in_graph(fused, count), "Unfused": common.in_graph(unfused, count)}
    )


def measure(context: Context, batches: list[int]) -> dict[str, Any]:
    torch.manual_seed(context.rank)
    compiled = torch.compile(quantize, dynamic=False, fullgraph=True)
    # max_bytes is raised, so that every size runs on the custom kernels.
    with mylib.init(name="bench", max_bytes=2 * WIDTH * max(batches)) as comm:
        times = {
            (format, tokens): race(format, tokens, compiled)
            for tokens in common.compiling_for(batches)
            for format in FORMATS
        }
        comm.check()
    return {"where": common.where(context), "times": dict(sorted(times.items()))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_world_sizes(parser)
    parser.add_argument("--tokens", type=int, nargs="+", choices=TOKENS, default=TOKENS)


def main(world_sizes: list[int], tokens: list[int]) -> None:
    common.require_gpu()
    table = []
    for world_size, result in common.run_at_each(world_sizes, measure, tokens):
        table += [(world_size, *at, *times.values()) for at, times in result["times"].items()]
    print("\nMicroseconds a call\n")
    common.print_table(["W", "Format", "Tokens", "mylib", "Unfused"], table)
    for format in FORMATS:
        if few := [row[4] / row[3] for row in table if row[1] == format and row[2] <= 64]:
            common.print_speedup(f"{format}, up to 64 tokens", few, 1.2)
    common.print_worst("All sizes", [row[4] / row[3] for row in table], 0.97)
