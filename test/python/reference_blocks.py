"""The block-scaled formats in plain torch, from their definitions."""

import torch
from torch.nn import functional

SIZES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_ue8m0": 128}
FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp4(values):
    """Two codes in a byte. Of two codes that are equally near, the even one wins."""
    distances = (values.abs().clamp(max=6).double()[..., None] - FP4_VALUES).abs()
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[distances[..., order].argmin(-1)] + 8 * values.signbit()
    codes = codes.where(~values.isnan(), 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def quantize(normed, format, global_scale=None):
    """Returns the codes, and the linear scales."""
    blocks = normed.float().unflatten(-1, (-1, SIZES[format]))
    largest = blocks.abs().amax(-1, keepdim=True)
    if format == "nvfp4":
        scales = (global_scale * (largest * (1 / 6))).clamp(max=448)
        scales = scales.where(largest.isfinite(), torch.nan).to(FP8)
        steps = scales.float() * (1 / global_scale)
        values = blocks * (1 / steps).where(steps != 0, 0)
    else:
        least = largest.double() / (6 if format == "mxfp4" else 448)
        powers = least.log2().ceil().clamp(min=-127).where(largest.isfinite(), torch.nan)
        scales = (powers + 127).nan_to_num(255).to(torch.uint8)
        values = (blocks.double() / 2**powers).float()
    values = values.flatten(-2)
    codes = to_fp4(values) if format.endswith("fp4") else values.clamp(-448, 448).to(FP8)
    return codes, scales[..., 0]


def swizzled(scales):
    rows = scales.reshape(-1, scales.shape[-1]).view(torch.uint8)
    padded = functional.pad(rows, (0, -rows.shape[1] % 4, 0, -len(rows) % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(padded.shape).view(scales.dtype)


def packed(scales):
    rows = scales.reshape(-1, scales.shape[-1]).view(torch.uint8)
    padded = functional.pad(rows, (0, -rows.shape[1] % 4, 0, -len(rows) % 4))
    return padded.unflatten(1, (-1, 4)).transpose(0, 1).flatten(1).view(scales.dtype)


LAYOUTS = {"linear": lambda scales: scales, "swizzled": swizzled, "packed": packed}


def dequantize(codes, scales, format, global_scale=1):
    if format.endswith("fp4"):
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()
        # A CUDA graph could not hold a copy of the table from the host.
        sizes = sum((nibbles % 8 == code) * size for code, size in enumerate(FP4_VALUES.tolist()))
        codes = sizes.where(nibbles < 8, -sizes)
    steps = scales if format == "nvfp4" else scales.view(torch.float8_e8m0fnu)
    return codes.float() * (steps.float() / global_scale).repeat_interleave(SIZES[format], -1)
