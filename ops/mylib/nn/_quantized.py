"""A rank's part of a linear layer's quantized weight."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from mylib import _weights
from mylib._weights import FORMATS, GROUP
from mylib.nn._split import Split

# A state dict has a place in this list, so it only grows.
_SCALES = ["tensor", "row", "block", "bfloat16", "float16"]


@dataclasses.dataclass(frozen=True)
class Quantized:
    """A whole layer's tensors. `granularity` is what shares a scale in FP8."""

    packed: Tensor
    scale: Tensor
    bias: Tensor | None
    format: str
    granularity: str

    @staticmethod
    def checked(packed: Tensor, scale: Tensor, bias: Tensor | None, format: str) -> "Quantized":
        if format not in FORMATS[1:]:
            raise ValueError(f"weight_format must be one of {list(FORMATS[1:])}, not {format!r}")
        granularity = _weights.checked_granularity(packed, scale, format)
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != packed.shape[:1]):
            raise ValueError(
                f"bias must have the shape [{len(packed)}], and is {_weights.describe(bias)}"
            )
        return Quantized(packed, scale, bias, format, granularity)

    @property
    def shape(self) -> list[int]:
        return [len(self.packed), self.packed.shape[1] * (2 if self.format == "int4" else 1)]

    def part(self, dim: int, split: Split) -> tuple[Tensor, Tensor]:
        """Returns the codes and the scales of this rank's rows or columns."""
        begin, end = split.offset, split.offset + split.count
        in_groups = self.granularity == "block" or (self.format == "int4" and dim == 1)
        if self.granularity == "block" and self.scale.numel() == 1 and split.count > 0:
            return self.packed.narrow(dim, begin, split.count), self.scale
        edges = (begin, end) if split.count > 0 else ()
        if in_groups and any(edge % GROUP and edge != split.total for edge in edges):
            raise ValueError(
                f"this rank's features, from {begin} to {end}, would cut a group of {GROUP} that "
                f"shares a scale; pass a multiple_of that {GROUP} divides"
            )
        in_byte = 2 if self.format == "int4" and dim == 1 else 1
        codes = self.packed.narrow(dim, begin // in_byte, split.count // in_byte)
        if in_groups:
            groups = _weights.groups_in(split.count)
            return codes, self.scale.narrow(dim, _weights.groups_in(begin), groups)
        if self.granularity == "tensor":
            return codes, self.scale.reshape([])
        scale = self.scale if self.format == "int4" else self.scale.reshape(-1, 1)
        return codes, scale[begin:end] if dim == 0 else scale


def padded_width(columns: int, format: str) -> int:
    """An int4 layer fills its last group with zeros."""
    return _weights.groups_in(columns) * GROUP if format == "int4" else columns


def quantize(weight: Tensor, format: str, granularity: str) -> tuple[Tensor, Tensor]:
    columns = weight.shape[1]
    if padding := padded_width(columns, format) - columns:
        weight = functional.pad(weight.detach(), (0, padding))
    packed, scale = _weights.quantize_weight(weight, format, granularity)
    assert scale is not None
    return packed, scale


def layout_of(format: str, granularity: str, scale: Tensor) -> list[int]:
    """Returns what a quantized layer adds to its layout. Loading would round a scale of another
    dtype without a word."""
    kind = granularity if format == "fp8" else str(scale.dtype).removeprefix("torch.")
    return [FORMATS.index(format), _SCALES.index(kind)]


def describe_layout(numbers: list[int]) -> dict[str, str | None]:
    lists = {"weight_format": FORMATS, "scales": _SCALES}
    return {
        name: dict(enumerate(names)).get(number)
        for (name, names), number in zip(lists.items(), numbers, strict=False)
    }


def as_bits(tensor: Tensor) -> Tensor:
    """Returns a view that a module's conversions, such as `half()`, leave as it is."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])
