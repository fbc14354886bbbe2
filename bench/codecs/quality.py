"""What each codec costs in accuracy: on normal values, and in a tensor-parallel GPT-2's perplexity.

Two ranks on the CPU engine, whose bits are those of every route.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

from bench import common
from mylib._demo import DEFAULT_MODEL
from mylib._demo.model import load
from mylib._demo.shard import shard
from mylib.testing import Context, Ranks

CODECS = ["none", "bf16", "fp8", "int8", "int6", "int4"]
AMPLITUDES = [1e-8, 1e-4, 1.0, 1e4]
WINDOW, WINDOWS = 1024, 20
INT8_LIMIT = 0.005


def error_on_normal_values(context: Context, codec: str) -> tuple[float, float]:
    """The largest over the amplitudes, and the bits of an element on the wire."""
    normal = torch.randn(context.world_size, 2**20, generator=torch.Generator().manual_seed(0))
    errors = []
    for amplitude in AMPLITUDES:
        everyone = (normal * amplitude).bfloat16()
        x, exact = everyone[context.rank], everyone.double().sum(0)
        result = torch.ops.mylib.car_allreduce(x, codec=codec)
        errors.append(float((result - exact).norm() / exact.norm()))
    return max(errors), context.comm.explain(x, codec=codec).wire_bytes * 8 / len(x)


@torch.inference_mode()
def perplexity(context: Context, codec: str, text: str) -> float:
    model, tokenizer = load(DEFAULT_MODEL)
    shard(model, context.rank, context.world_size, codec)
    # Joins the lines, and drops the marks of italics.
    tokens = tokenizer.encode(" ".join(text.replace("_", "").split()))[: WINDOW * WINDOWS]
    if len(tokens) < WINDOW * WINDOWS:
        raise ValueError(f"the text has {len(tokens)} tokens, and {WINDOW * WINDOWS} are needed")
    windows: Any = torch.tensor(tokens).view(WINDOWS, 1, WINDOW)
    return math.exp(sum(float(model(window, labels=window).loss) for window in windows) / WINDOWS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a file of English prose")


def main(text: Path) -> None:
    prose = text.read_text()
    rows, perplexities = [], {}
    with Ranks(2, placement="cpu") as ranks:
        for codec in CODECS:
            error, bits = ranks.run(error_on_normal_values, codec)[0]
            value = perplexities[codec] = ranks.run(perplexity, codec, prose, timeout=3600)[0]
            change = f"{value / perplexities['none'] - 1:+.2%}"
            rows.append((codec, f"{bits:g}", f"{error:.2%}", value, change))
    common.print_table(["Codec", "Bits", "Error", "Perplexity", "Change"], rows)
    met = perplexities["int8"] <= perplexities["none"] * (1 + INT8_LIMIT)
    print(f"The limit of +{INT8_LIMIT:.1%} for int8 is {'met' if met else 'MISSED'}")
