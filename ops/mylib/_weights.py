"""The formats of a linear layer's quantized weight. docs/weights.md specifies their layouts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 128
"""An int4 group has this many columns. An FP8 block has as many, and as many rows."""
FORMATS = ("dense", "fp8", "int4")
"""A layer's state dict has a place in this tuple, so it only grows."""
GRANULARITIES = ("tensor", "row", "block")
HALVES = (torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn
_LARGEST_CODE = 15
_ELEMENTS_AT_ONCE = 2**24


def check_format(format: str, granularity: str = "row", argument: str = "format") -> None:
    if format not in FORMATS:
        raise ValueError(f"{argument} {format!r} is not supported; use one of {list(FORMATS)}")
    if granularity not in GRANULARITIES:
        raise ValueError(
            f"granularity {granularity!r} is not supported; use one of {list(GRANULARITIES)}"
        )
    if format != "fp8" and granularity != "row":
        raise ValueError(f"granularity is for 'fp8', and {argument} is {format!r}")


def describe(tensor: Any) -> str:
    if not isinstance(tensor, Tensor):
        return type(tensor).__name__
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _require_floating_matrix(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != 2 or not tensor.is_floating_point():
        raise ValueError(f"{name} must be a floating matrix, not {describe(tensor)}")


def groups_in(count: int) -> int:
    return -(-count // GROUP)


def quantize_weight(
    weight: Tensor, format: str, granularity: str = "row"
) -> tuple[Tensor, Tensor | None]:
    """Returns `(packed, scale)` for a linear layer's `[N, K]` weight, on the same device.

    Args:
        format: "fp8", or "int4", for which 128 must divide K. "dense" gives `(weight, None)`.
        granularity: For FP8, what shares a scale: the "tensor", a "row", or a "block" of 128 rows
            and 128 columns.
    """
    check_format(format, granularity)
    _require_floating_matrix("weight", weight)
    if format == "dense":
        return weight, None
    if format == "int4" and weight.shape[1] % GROUP:
        raise ValueError(
            f"format 'int4' needs a weight whose width {GROUP} divides, not {weight.shape[1]}; "
            "pad the weight and the input with zeros"
        )
    rows, columns = weight.shape
    packed, scale = empty_weight(rows, columns, format, granularity, weight.dtype, weight.device)
    if weight.is_meta or weight.numel() == 0:
        return packed, scale.fill_(1)
    # Whole blocks of rows at a time bound the memory that float32 copies take.
    step = GROUP * max(1, _ELEMENTS_AT_ONCE // GROUP // columns)
    parts = weight.detach().split(step)
    largest = torch.stack([part.float().abs().amax() for part in parts]).amax()
    if not largest <= torch.finfo(torch.float32).max / 4:
        raise ValueError("weight has values that are not finite, or too large to quantize")
    if granularity == "tensor":
        scales = [scale.copy_(_fp8_scale(largest))] * len(parts)
    else:
        scales = list(scale.split(step // GROUP if granularity == "block" else step))
    for part, codes, its_scale in zip(parts, packed.split(step), scales, strict=True):
        if format == "int4":
            _to_int4(part.float(), codes, its_scale)
        else:
            _to_fp8(part.float(), codes, its_scale, granularity)
    return packed, scale


def empty_weight(
    rows: int, columns: int, format: str, granularity: str, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns room for a weight of `dtype` in a quantized format."""
    if format == "int4":
        pairs = torch.float16 if dtype == torch.float16 else torch.bfloat16
        return (
            torch.empty(rows, columns // 2, dtype=torch.uint8, device=device),
            torch.empty(rows, columns // GROUP, 2, dtype=pairs, device=device),
        )
    shapes = {"tensor": [], "row": [rows, 1], "block": [groups_in(rows), groups_in(columns)]}
    return (
        torch.empty(rows, columns, dtype=FP8, device=device),
        torch.empty(shapes[granularity], dtype=torch.float32, device=device),
    )


def _fp8_scale(largest: Tensor) -> Tensor:
    # A GPU multiplies by the reciprocal of a number, but divides by a tensor as the CPU does.
    ratio = largest / largest.new_tensor(torch.finfo(FP8).max)
    return ratio.clamp(min=torch.finfo(torch.float32).tiny)


def _to_fp8(values: Tensor, codes: Tensor, scale: Tensor, granularity: str) -> None:
    if granularity == "row":
        scale.copy_(_fp8_scale(values.abs().amax(1, keepdim=True)))
    elif granularity == "block":
        rows, columns = values.shape
        whole = functional.pad(values.abs(), (0, -columns % GROUP, 0, -rows % GROUP))
        scale.copy_(_fp8_scale(whole.reshape(len(scale), GROUP, -1, GROUP).amax((1, 3))))
        scale = _over_blocks(scale, values.shape)
    codes.copy_((values / scale).clamp(-torch.finfo(FP8).max, torch.finfo(FP8).max))


def _over_blocks(scale: Tensor, shape: torch.Size) -> Tensor:
    return scale.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[: shape[0], : shape[1]]


def _to_int4(values: Tensor, codes: Tensor, pairs: Tensor) -> None:
    """A group's range includes 0, so that its zero point is a code."""
    groups = values.unflatten(1, (-1, GROUP))
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)
    exact = (high - low) / low.new_tensor(_LARGEST_CODE)
    # The scale is rounded up, so that the codes still span the group, and is never 0.
    nearest = exact.to(pairs.dtype)
    above = (nearest.view(torch.int16) + 1).view(pairs.dtype)
    step = torch.where(nearest < exact, above, nearest).float().where(exact > 0, 1)
    zero = (-low / step).round() + 0.0
    pairs.copy_(torch.cat([step, zero], 2))
    # The nearest code may stand for a value beyond float16's largest.
    most = (step.new_tensor(torch.finfo(pairs.dtype).max) / step).floor()
    levels = ((groups / step).round().clamp(-most, most) + zero).clamp(0, _LARGEST_CODE)
    codes.copy_(pack_nibbles(levels.to(torch.uint8).flatten(1)))


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 0xF, packed >> 4], 2).flatten(1)


def checked_granularity(packed: Tensor, scale: Tensor | None, format: str) -> str:
    """Checks a quantized weight as the operators do, and returns what shares a scale in FP8."""
    codes = FP8 if format == "fp8" else torch.uint8
    if not isinstance(packed, Tensor) or packed.dim() != 2 or packed.dtype != codes:
        raise ValueError(f"packed must be a {codes} matrix for {format!r}, not {describe(packed)}")
    if not isinstance(scale, Tensor) or scale.device != packed.device:
        raise ValueError(f"scale must be a tensor on {packed.device}, as packed is")
    rows, columns = packed.shape
    shape = list(scale.shape)
    if format == "int4":
        if 2 * columns % GROUP:
            raise ValueError(f"packed must have rows of whole groups, of {GROUP // 2} bytes each")
        if shape == (needed := [rows, 2 * columns // GROUP, 2]) and scale.dtype in HALVES:
            return "row"
        raise ValueError(f"scale must be bfloat16 or float16 {needed}, not {describe(scale)}")
    blocks = [groups_in(rows), groups_in(columns)]
    for granularity, shapes in [
        ("tensor", [[], [1]]),
        ("row", [[rows], [rows, 1]]),
        ("block", [blocks]),
        ("tensor", [[1, 1]]),
    ]:
        if shape in shapes and scale.dtype == torch.float32:
            return granularity
    raise ValueError(
        f"scale must be float32: one number, [{rows}, 1] for rows, or {blocks} for blocks; "
        f"it is {describe(scale)}"
    )


def dequantize_weight(packed: Tensor, scale: Tensor | None, format: str) -> Tensor:
    """Returns the `[N, K]` float32 values that a weight in `format` stands for."""
    check_format(format)
    if format == "dense":
        _require_floating_matrix("packed", packed)
        if scale is not None:
            raise ValueError("scale must be None for a dense weight")
        return packed.float()
    granularity = checked_granularity(packed, scale, format)
    assert scale is not None
    if format == "int4":
        step, zero = scale.float().split(1, 2)
        codes = unpack_nibbles(packed).unflatten(1, (scale.shape[1], GROUP))
        return ((codes - zero) * step).flatten(1)
    spread = _over_blocks(scale, packed.shape) if granularity == "block" else scale.reshape(-1, 1)
    return packed.float() * spread
