"""Converts the quantized weights of published checkpoints to our formats, and changes no value."""

import torch
from torch import Tensor

from mylib._weights import FP8, GROUP, HALVES, describe, groups_in, unpack_nibbles

_CODES_IN_WORD = 8
# The first GPTQ format stores each zero point less one.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


def weight_from_fp8_blocks(weight: Tensor, weight_scale_inv: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `(packed, scale)` in the format "fp8", for the two tensors of these names in a
    checkpoint whose `weight_block_size` is `[128, 128]`."""
    _require_matrix("weight", weight, FP8)
    _require_matrix(
        "weight_scale_inv", weight_scale_inv, torch.float32, *HALVES, torch.float8_e8m0fnu
    )
    if list(weight_scale_inv.shape) != (blocks := [groups_in(size) for size in weight.shape]):
        raise ValueError(
            f"weight_scale_inv must be {blocks}, with a scale for each block of {GROUP} rows and "
            f"{GROUP} columns, and is {describe(weight_scale_inv)}"
        )
    scale = weight_scale_inv.detach().to(weight.device, torch.float32)
    return weight.detach().contiguous(), scale.contiguous()


def weight_from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
) -> tuple[Tensor, Tensor]:
    """Returns `(packed, scale)` in the format "int4", for the tensors of these names in a 4-bit
    GPTQ checkpoint. Its groups must be whole rows, or a multiple of 128 neighbouring columns.

    Args:
        checkpoint_format: "gptq" or "gptq_v2", as the checkpoint's quantization config says.
    """
    if checkpoint_format not in _ZERO_OFFSETS:
        raise ValueError(
            f"checkpoint_format {checkpoint_format!r} is not supported; "
            f"use one of {list(_ZERO_OFFSETS)}"
        )
    _require_matrix("qweight", qweight, torch.int32)
    _require_matrix("qzeros", qzeros, torch.int32)
    _require_matrix("scales", scales, *HALVES)
    columns, rows, groups = len(qweight) * _CODES_IN_WORD, qweight.shape[1], len(scales)
    if scales.shape[1] != rows or (len(qzeros), qzeros.shape[1] * _CODES_IN_WORD) != (groups, rows):
        raise ValueError(
            "qweight, qzeros and scales must be [K / 8, N], [groups, N / 8] and [groups, N], as in "
            f"a 4-bit GPTQ checkpoint, and are {list(qweight.shape)}, {list(qzeros.shape)} and "
            f"{list(scales.shape)}"
        )
    if groups == 0 or columns % (groups * GROUP):
        raise ValueError(
            f"scales has {groups} groups for {columns} columns, but the format 'int4' needs a "
            f"group size that {GROUP} divides"
        )
    size = columns // groups
    in_order = torch.arange(columns, device="cpu") // size
    if g_idx is not None and not torch.equal(g_idx.cpu().long(), in_order):
        raise ValueError(
            f"g_idx must give each {size} neighbouring columns a group; a checkpoint that was made "
            "with desc_act, or whose last group is short, cannot be converted"
        )
    zeros = (unpack_nibbles(_bytes_of(qzeros)) + _ZERO_OFFSETS[checkpoint_format]) & 0xF
    pairs = torch.stack([scales.detach().T, zeros.T.to(scales)], 2).to(qweight.device)
    return _bytes_of(qweight.T), pairs.repeat_interleave(size // GROUP, 1)


def _bytes_of(words: Tensor) -> Tensor:
    """A word's first code is in its lowest bits, as a byte's is, and machines are little-endian."""
    dense = words.clone(memory_format=torch.contiguous_format)
    return dense.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])


def _require_matrix(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != 2 or tensor.dtype not in dtypes:
        kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ValueError(f"{name} must be a matrix of {kinds}, not {describe(tensor)}")
