"""The formats of quantized tables."""

from typing import Any

import torch
from torch import Tensor

BITS = {f"{family}{bits}": bits for family in ("fused", "tbe") for bits in (8, 4, 2)}
_HALF_PAIR_BYTES = 4


def _scale_bytes(format: str) -> int:
    if format not in BITS:
        raise ValueError(f"format {format!r} is not supported; use one of {['dense', *BITS]}")
    return 8 if format == "fused8" else _HALF_PAIR_BYTES


def row_bytes(format: str, embedding_dim: int) -> int:
    scale_bytes, in_byte = _scale_bytes(format), 8 // BITS[format]
    if format.startswith("fused") and embedding_dim % in_byte != 0:
        raise ValueError(
            f"format {format!r} needs a width that {in_byte} divides, not {embedding_dim}; "
            f"use 'tbe{BITS[format]}'"
        )
    return scale_bytes + (embedding_dim + in_byte - 1) // in_byte


def dim_of(shard: Tensor, format: str, embedding_dim: int | None) -> Any:
    """How many values a row stands for, if it is a valid one. It may be symbolic."""
    if embedding_dim is not None:
        return max(embedding_dim, 0)
    columns = shard.shape[-1] if shard.dim() > 0 else 0
    if format not in BITS:
        return columns
    return torch.sym_max(columns - _scale_bytes(format), 0) * (8 // BITS[format])


def quantize_table(weight: Tensor, format: str) -> Tensor:
    """Returns the rows of a floating table in `format`, as uint8, on the same device.

    Each row is quantized by itself, so a shard of the result is the result for that shard.
    For "dense", returns `weight`.
    """
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a floating matrix, not {weight.dtype} {list(weight.shape)}"
        )
    if format == "dense":
        return weight
    table = weight.new_zeros(len(weight), row_bytes(format, weight.shape[1]), dtype=torch.uint8)
    if weight.numel() > 0:
        step = max(1, 2**22 // weight.shape[1])
        for rows, packed in zip(weight.detach().split(step), table.split(step), strict=True):
            packed.copy_(_pack(rows.to("cpu", torch.float32).contiguous(), format))
    return table


def _pack(rows: Tensor, format: str) -> Tensor:
    kind = torch.float32 if format == "fused8" else torch.float16
    if not (rows.abs() <= torch.finfo(kind).max / 2).all():
        raise ValueError(
            f"weight has values that are not finite, or too large for the scales of {format!r}"
        )
    if format == "tbe8":
        # The codes are chosen for the rounded scale and bias.
        bias = rows.amin(1, keepdim=True).half()
        scale = ((rows.amax(1, keepdim=True) - bias) / 255).half()
        scale[scale == 0] = 1
        codes = ((rows - bias) / scale).round().clamp(0, 255).to(torch.uint8)
        return torch.cat([scale.view(torch.uint8), bias.view(torch.uint8), codes], 1)
    bits = BITS[format]
    prepack = getattr(
        torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_prepack"
    )
    filler = rows[:, -1:].expand(-1, -rows.shape[1] % (8 // bits))
    packed = prepack(torch.cat([rows, filler], 1))
    return packed.roll(_HALF_PAIR_BYTES, 1) if format.startswith("tbe") else packed


def dequantize(rows: Tensor, format: str, embedding_dim: int) -> Tensor:
    """Of rows that an operator has accepted."""
    if format == "dense":
        return rows
    size, bits = _scale_bytes(format), BITS[format]
    first = format.startswith("tbe")
    pair, codes = (rows[:, :size], rows[:, size:]) if first else (rows[:, -size:], rows[:, :-size])
    pair = pair.flatten().clone().view(torch.float32 if size == 8 else torch.float16).float()
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=rows.device)
    codes = (codes[..., None] >> shifts & (2**bits - 1)).flatten(1)[:, :embedding_dim]
    return codes * pair[0::2, None] + pair[1::2, None]
