"""Shapes of the local codec operators, for tracing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mylib import _native  # noqa: F401

BLOCK_ELEMENTS = 32
_BLOCK_BYTES = {"bf16": 64, "fp8": 34, "int8": 34, "int6": 26, "int4": 18, "fp16": 64}
CODECS = ("none", *_BLOCK_BYTES, "lossless")


def check_codec(codec: str) -> None:
    if codec not in CODECS:
        raise ValueError(f"codec {codec!r} is not supported; use one of {list(CODECS)}")


def check_lossy(codec: str) -> None:
    if codec not in _BLOCK_BYTES:
        raise ValueError(f"codec {codec!r} is not supported; use one of {list(_BLOCK_BYTES)}")


@torch.library.register_fake("mylib::car_encode")
def _fake_encode(input: Tensor, codec: str) -> Tensor:
    check_lossy(codec)
    blocks = (input.numel() + BLOCK_ELEMENTS - 1) // BLOCK_ELEMENTS
    return input.new_empty(blocks * _BLOCK_BYTES[codec], dtype=torch.uint8)


@torch.library.register_fake("mylib::car_decode")
def _fake_decode(
    codes: Tensor, codec: str, shape: Sequence[int], *, out_dtype: torch.dtype | None = None
) -> Tensor:
    return codes.new_empty(shape, dtype=out_dtype or torch.float32)
