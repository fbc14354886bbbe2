"""The weight formats as docs/weights.md specifies them, element by element, and weights in them."""

import torch

FP8 = torch.float8_e4m3fn
# Each is a format, and what shares a scale or the dtype of the scales.
KINDS = [
    *(("fp8", granularity) for granularity in ("tensor", "row", "block")),
    *(("int4", dtype) for dtype in (torch.bfloat16, torch.float16)),
]


def values_of(packed, scale, format):
    """Returns them in float64."""
    if format == "dense":
        return packed.double()
    rows = torch.arange(len(packed))[:, None]
    if format == "int4":
        columns = torch.arange(2 * packed.shape[1])
        codes = packed[rows, columns // 2].long() // 16 ** (columns % 2) % 16
        pairs = scale.double()[rows, columns // 128]
        return (codes - pairs[..., 1]) * pairs[..., 0]
    columns = torch.arange(packed.shape[1])
    if scale.numel() == 1 or scale.shape in [(len(packed),), (len(packed), 1)]:
        return packed.double() * scale.double().reshape(-1, 1)
    return packed.double() * scale.double()[rows // 128, columns // 128]


def exact_weight(kind, rows, columns, seed):
    """Returns `(packed, scale)`. Any 16-bit dtype holds the values, and float32 their products with
    small whole numbers, in any order."""
    format, detail = kind
    generator = torch.Generator().manual_seed(seed)

    def below(end, *shape):
        return torch.randint(end, shape, generator=generator)

    blocks = (rows + 127) // 128, (columns + 127) // 128
    if format == "int4":
        pairs = [2.0 ** (below(4, rows, blocks[1]) - 3), below(16, rows, blocks[1])]
        return below(256, rows, columns // 2).to(torch.uint8), torch.stack(pairs, 2).to(detail)
    shape = {"tensor": (), "row": (rows, 1), "block": blocks}[detail]
    return (below(31, rows, columns) - 15).to(FP8), 2.0 ** (below(4, *shape) - 3)


def silu_mul(input):
    gate, value = input.double().tensor_split(2, -1)
    return (gate * gate.sigmoid() * value).to(input.dtype)
