"""The codecs in plain torch, as docs/codecs.md defines them."""

import functools

import torch

from reference import assert_same_bits

CODECS = ["bf16", "fp8", "int8", "int6", "int4", "fp16"]
CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}
BLOCK = 32
TINY = 2.0**-126
NOT_FINITE = 0xFFFF

encode_op = torch.ops.mylib.car_encode
decode_op = torch.ops.mylib.car_decode


def _zero_code(place, top):
    return (place * top / 15).round()


def _integer_header(blocks, top):
    above, below = blocks.amax(1).clamp(min=0), (-blocks).amax(1).clamp(min=0)

    def room_below(place):
        return _zero_code(place, top) + 31 / 64

    def room_above(place):
        return top - _zero_code(place, top) + 31 / 64

    share = (below / 2) / (above / 2 + below / 2).clamp(min=TINY)
    lower = (share * 15).floor().clamp(max=14)
    place = lower + (share * room_above(lower + 1) > (1 - share) * room_below(lower))
    step = torch.maximum(below / room_below(place), above / room_above(place)).clamp(min=TINY)
    fraction, exponent = torch.frexp(step)
    scale = torch.ldexp((fraction.double() * 32).ceil() / 32, exponent.double()).float()
    return scale, place


def _quantize(x, codec):
    """Returns each block's header, its codes, and the values that they stand for."""
    blocks = torch.nn.functional.pad(x.flatten().float(), (0, -x.numel() % BLOCK)).view(-1, BLOCK)
    if codec in CASTS:
        return None, blocks.to(CASTS[codec]), blocks.to(CASTS[codec]).float()
    finite = blocks.isfinite().all(1)
    blocks = blocks.where(finite[:, None], 0)
    if codec == "fp8":
        largest = blocks.abs().amax(1)
        scale = (largest / torch.full_like(largest, 448)).clamp(min=TINY).bfloat16()
        header, scale = scale.view(torch.int16).int(), scale.float()[:, None]
        codes = (blocks * scale.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn)
        codes, values = codes.view(torch.uint8), codes.float() * scale
    else:
        top = 2 ** int(codec[3:]) - 1
        scale, place = _integer_header(blocks, top)
        header = (scale.view(torch.int32) >> 19) * 16 + place.int()
        scale, zero = scale[:, None], _zero_code(place, top)[:, None]
        codes = ((blocks * scale.reciprocal()).double() + zero).round().abs().float()
        assert (codes <= top).all()
        values = (codes - zero) * scale
    values = values.clamp(torch.finfo(torch.bfloat16).min, torch.finfo(torch.bfloat16).max)
    whole = finite[:, None]
    return header.where(finite, NOT_FINITE), codes * whole, values.where(whole, torch.nan)


def encode(x, codec):
    header, codes, _ = _quantize(x, codec)
    if codec in CASTS:
        return codes.view(torch.int16).where(~codes.isnan(), 0x7FFF).view(torch.uint8).flatten()
    header_bits = header[:, None] >> torch.arange(16)
    code_bits = (codes.long()[..., None] >> torch.arange(int(codec[-1]))).flatten(1)
    bits = torch.cat([header_bits, code_bits], 1).view(-1, 8) & 1
    return (bits << torch.arange(8)).sum(1).to(torch.uint8)


def round_trip(x, codec):
    """In float32."""
    return _quantize(x, codec)[2].flatten()[: x.numel()].view(x.shape)


def reduce(xs, codec, op="sum", bias=None):
    dtype = xs[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = functools.reduce(torch.add, (round_trip(x, codec).to(wide) for x in xs))
    if op == "avg":
        total = total / torch.full_like(total, len(xs))
    total = round_trip(total, codec).to(wide)
    return (total if bias is None else total + bias.to(wide)).to(dtype)


def check_call(ctx, xs, codec, bias=None, *, op="sum", variants=({},)):
    """With each variant of the options, both operators give the reference's bits."""
    expected = reduce(xs, codec, op, bias)
    bias = None if bias is None else bias.to(ctx.device)
    for variant in variants:
        options = {"op": op, "codec": codec, **variant}
        label = f"{xs[0].dtype} {list(xs[0].shape)} {options}"
        x = xs[ctx.rank].to(ctx.device, copy=True)
        assert_same_bits(torch.ops.mylib.car_allreduce(x, bias, **options), expected, label)
        torch.ops.mylib.car_allreduce_(x, bias, **options)
        assert_same_bits(x, expected, f"in place {label}")


def awkward_blocks(dtype):
    """Rows of one block each: tiny, huge, constant, one-sided, with outliers, and not finite."""
    limits = torch.finfo(dtype)
    normal = torch.randn(BLOCK, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
    special = [0.0, -0.0, 1.0, -3.0, limits.smallest_normal * limits.eps, limits.smallest_normal]
    special += [limits.max, limits.min, 1e30, torch.inf, -torch.inf, torch.nan]
    rows = [normal.abs(), -normal.abs(), normal + 1000, torch.arange(BLOCK) - 15.5]
    for value in special:
        outlier = normal.clone()
        outlier[5] = value
        rows += [outlier, torch.full_like(normal, value), normal / normal.abs().max() * value]
    return torch.stack(rows).to(dtype)
