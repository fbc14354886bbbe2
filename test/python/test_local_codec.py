"""car_encode and car_decode."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from mylib.testing import on_ranks
from reference import FLOATS, assert_same_bits, needs_gpu, random
from reference_codec import CODECS, awkward_blocks, decode_op, encode, encode_op, round_trip
from test_layouts import LAYOUTS, stored_as

# Format version 1: the codes of (-5, -4, ..., 26) / 4.
STORED = {
    "bf16": "a0bf80bf40bf00bf80be0000803e003f403f803fa03fc03fe03f004010402040"
    "304040405040604070408040884090409840a040a840b040b840c040c840d040",
    "fp16": "00bd00bc00ba00b800b4000000340038003a003c003d003e003f004080400041"
    "80410042804200438043004440448044c044004540458045c045004640468046",
    "fp8": "6e3cebe9e5e1d900596165696b6d6f717273747576777879797a7a7b7b7c7c7d7d7e",
    "int8": "137a0d151c242b333b424a515960686f777e868d959ca4abb3bbc2cad1d9e0e8eff7",
    "int6": "137c4471244bf3445365611ae78122599ee9dabef15cdbb8cefb",
    "int4": "127e00112232435465768798a9aabbccddee",
}


def check_local(x, codec, device):
    label = f"{codec} {x.dtype} {list(x.shape)}"
    codes = encode_op(x.to(device), codec)
    assert torch.equal(codes.cpu(), encode(x, codec)), label
    decoded = decode_op(codes, codec, x.shape, out_dtype=x.dtype)
    assert_same_bits(decoded, round_trip(x, codec).to(x.dtype), label)


@pytest.mark.parametrize("codec", CODECS)
@on_ranks(1)
def test_the_bytes_are_the_documented_ones(ctx, codec):
    shapes = [(), (0, 3), (31,), (1, 100), (3, 257), (1025,), (9, 4096)]
    for dtype in FLOATS:
        for x in [*(random(shape, dtype) for shape in shapes), awkward_blocks(dtype)]:
            check_local(x, codec, ctx.device)


@on_ranks(1)
def test_every_16_bit_pattern(ctx):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    shuffled = patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for codec, dtype, x in itertools.product(CODECS, FLOATS[1:3], (patterns, shuffled)):
        check_local(x.view(dtype), codec, ctx.device)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    values=st.lists(st.floats(-(2.0**126), 2.0**126, width=32), min_size=1, max_size=32),
    bits=st.sampled_from([4, 6, 8]),
)
def test_an_integer_code_is_never_off_by_more_than_half_a_step(values, bits):
    x, codec = torch.tensor(values), f"int{bits}"
    check_local(x, codec, "cpu")
    decoded = decode_op(encode_op(x, codec), codec, x.shape)
    # Zero's place and the scale are both rounded, which widens a step by a sixth at most.
    step = max((max(0, *values) - min(0, *values)) / (2**bits - 1) * 7 / 6, 2.0**-126)
    assert ((decoded.double() - x.double()).abs() <= step / 2).all()
    assert (decoded[x == 0] == 0).all()


@pytest.mark.parametrize("codec", CODECS)
def test_stored_codes_still_open(codec):
    codes = torch.tensor(list(bytes.fromhex(STORED[codec])), dtype=torch.uint8)
    x = torch.arange(-5, 27) / 4
    assert torch.equal(encode_op(x, codec), codes)
    assert_same_bits(decode_op(codes, codec, [32]), round_trip(x, codec))


@on_ranks(1)
def test_any_layout(ctx):
    x = random((3, 7, 11), torch.bfloat16)
    for layout in LAYOUTS:
        codes = encode_op(stored_as(layout, x, ctx.device), "int6")
        assert torch.equal(codes.cpu(), encode(x, "int6"))
        decoded = decode_op(stored_as(layout, codes, ctx.device), "int6", x.shape)
        assert_same_bits(decoded, round_trip(x, "int6"), layout)


@needs_gpu
@on_ranks(1)
def test_more_than_two_to_the_31_elements(ctx):
    row = random((1_000_032,), torch.bfloat16)
    x = row.cuda().repeat(2**31 // len(row) + 1, 1)
    decoded = decode_op(encode_op(x, "int4"), "int4", x.shape, out_dtype=x.dtype)
    assert (decoded == round_trip(row, "int4").bfloat16().cuda()).all()


def test_bad_arguments():
    x = torch.ones(40)
    codes = encode_op(x, "int4")
    for call, message in [
        (lambda: encode_op(x, "int3"), "codec 'int3'.*'int4'"),
        (lambda: encode_op(x, "none"), "codec 'none'.*one of 'bf16'"),
        (lambda: encode_op(x.to("meta"), "int3"), "codec 'int3'"),
        (lambda: encode_op(x.int(), "int4"), "input must be float32"),
        (lambda: encode_op(x.bool(), "int4"), "input must be float32"),
        (lambda: encode_op(x.to_sparse(), "int4"), "input is not a dense"),
        (lambda: decode_op(codes, "int8", [40]), "codes has 36 bytes.*take 68"),
        (lambda: decode_op(codes, "int4", [400]), "codes has 36 bytes"),
        (lambda: decode_op(codes, "int4", [-1]), "shape"),
        (lambda: decode_op(codes, "int4", [2**50]), "shape"),
        (lambda: decode_op(codes.char(), "int4", [40]), "codes must be uint8"),
        (lambda: decode_op(codes, "int4", [40], out_dtype=torch.int32), "out_dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_schemas_and_fakes():
    assert str(encode_op.default._schema) == "mylib::car_encode(Tensor input, str codec) -> Tensor"
    assert str(decode_op.default._schema) == (
        "mylib::car_decode(Tensor codes, str codec, SymInt[] shape, *, "
        "ScalarType? out_dtype=None) -> Tensor"
    )
    for codec in CODECS:
        with FakeTensorMode():
            shape = encode_op(torch.ones(3, 257), codec).shape
        assert shape == encode(torch.ones(3, 257), codec).shape
    assert not encode_op(torch.ones(3, requires_grad=True), "int8").requires_grad


def test_under_compile_with_dynamic_shapes():
    def function(x):
        return decode_op(encode_op(x, "fp8"), "fp8", x.shape, out_dtype=torch.float64)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (random((3, 50)), random((7, 9))):
        assert_same_bits(compiled(x), round_trip(x, "fp8").double())
