"""The norm whose result is in a block-scaled format."""

import itertools

import pytest
import torch
import torch.distributed as dist

import mylib
import reference_blocks
from every_call import connect
from mylib.testing import on_ranks
from reference import FLOATS, assert_same_bits, inputs, needs_gpu, random, reduce
from reference_blocks import FP8, SIZES
from test_graphs import capture
from test_layouts import LAYOUTS, stored_as
from test_norm import EPS, assert_within_tolerance, norm, normalized, on_device

norm_quant = torch.ops.mylib.car_allreduce_rmsnorm_quant
SCALE_LAYOUTS = list(reference_blocks.LAYOUTS)


def scale_for(format, value=37.3):
    return torch.tensor([value]) if format == "nvfp4" else None


def assert_same_codes(actual, expected, label=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    assert_same_bits(actual.float(), expected.float(), label)


def assert_quantized(results, normed, format, global_scale, layout="linear"):
    codes, scales = reference_blocks.quantize(normed.cpu(), format, global_scale)
    scales = reference_blocks.LAYOUTS[layout](scales)
    for actual, expected in zip(results, (codes, scales), strict=False):
        assert_same_codes(actual, expected, f"{format} {layout} {normed.dtype} {normed.shape}")


def quantized_as_they_are(ctx, values, format, global_scale=None, **options):
    """The norm of a row of ones is its weight."""
    ones = torch.ones(1, len(values), dtype=values.dtype)
    call = on_device(ctx, norm_quant)
    return call(ones, None, values, 0.0, None, global_scale, format=format, **options)


def test_schema():
    assert str(norm_quant.default._schema) == (
        "mylib::car_allreduce_rmsnorm_quant(Tensor input, Tensor? residual, Tensor weight, "
        "float eps, Tensor? bias=None, Tensor? global_scale=None, *, str format, "
        'str scale_layout="linear", bool keep_normed=False, float weight_offset=0., '
        'str codec="none", str group_name="") '
        "-> (Tensor quantized, Tensor scales, Tensor residual_out, Tensor normed)"
    )


def check_formats(ctx, shapes, **group):
    for turn, (shape, format) in enumerate(itertools.product(shapes, SIZES)):
        dtype = [torch.bfloat16, torch.float16, FLOATS[turn % len(FLOATS)]][turn % 3]
        xs, layout = inputs(ctx, shape, dtype), SCALE_LAYOUTS[turn // 3 % 3]
        residual = random(shape, dtype, 7) if turn % 5 else None
        bias = random(shape[-1:], dtype, 6) if turn % 7 == 3 else None
        weight = random(shape[-1:], torch.float32 if turn % 7 == 5 else dtype, 8)
        storage = LAYOUTS[(turn + ctx.rank) % len(LAYOUTS)] if turn % 4 == 1 else "dense"
        x, *others = (
            None if each is None else stored_as(storage, each, ctx.device)
            for each in (xs[ctx.rank], residual, weight, bias, scale_for(format))
        )
        arguments = x, *others[:2], EPS, *others[2:]
        normed, _ = norm(*arguments[:5], weight_offset=1.0, **group)
        options = {"format": format, "scale_layout": layout, "weight_offset": 1.0, **group}
        keeps = (turn + ctx.rank) % 2 == 0
        *results, sums, kept = norm_quant(*arguments, keep_normed=keeps, **options)
        total = reduce(xs, bias=bias)
        assert_same_bits(sums, total if residual is None else total + residual)
        assert_within_tolerance(normed.cpu(), normalized(sums.cpu(), weight, 1.0))
        assert_same_bits(kept, normed if keeps else normed.new_empty(0))
        assert_quantized(results, normed, format, scale_for(format), layout)


@on_ranks(1, 2, 3, 8, timeout=300)
def test_it_quantizes_the_rounded_norm(ctx):
    shapes = [(128,), (0, 256), (2, 3, 384), (129, 128), (5, 7168)]
    if ctx.device.type == "cuda":
        shapes += [(1, 16384), (13, 4096), (40, 4096), (256, 4096), (70, 5120), (3, 40064)]
    check_formats(ctx, shapes)


@needs_gpu
@on_ranks(2, 3, 8, timeout=300)
def test_many_rows_in_the_fused_kernels(ctx):
    """Without max_blocks, the planner gives most of these to a second kernel."""
    with mylib.init(name="fused", max_blocks=64) as comm:
        check_formats(ctx, [(40, 4096), (70, 5120), (256, 4096)], group_name=comm.name)


@needs_gpu
@pytest.mark.parametrize("route", ["host", "nccl"])
@on_ranks(2, 3, 8, timeout=300)
def test_other_routes_give_the_same_bits(ctx, route):
    with connect(ctx, route, deterministic=True) as comm:
        check_formats(ctx, [(3, 384), (40, 4096)], group_name=comm.name)


@pytest.mark.parametrize("format", SIZES)
@on_ranks(1)
def test_every_finite_value_beside_many_largest_ones(ctx, format):
    for dtype in (torch.bfloat16, torch.float16):
        values = torch.arange(2**16).to(torch.uint16).view(dtype)
        values = values.where(values.isfinite(), 0) + 0
        # A block then holds values up to 128, 2048 and any number of codes apart.
        for step in (1, 17, 129, 40_503):
            for part in values[torch.arange(2**16) * step % 2**16].chunk(4):
                results = quantized_as_they_are(ctx, part, format, scale_for(format))
                assert_quantized(results, part[None], format, scale_for(format))


@pytest.mark.parametrize("format", SIZES)
@on_ranks(1)
def test_zeros_nan_infinity_and_huge_values(ctx, format):
    size, scale = SIZES[format], scale_for(format, 1.0)
    values = torch.ones(5, size, dtype=torch.bfloat16)
    values[0], values[1, 3], values[2, 5], values[3, 1] = 0, torch.nan, -torch.inf, 1e30
    results = quantized_as_they_are(ctx, values.flatten(), format, scale)
    assert_quantized(results, values.view(1, -1), format, scale)
    back = reference_blocks.dequantize(*results[:2], format).view(5, size)
    assert (back[0] == 0).all()
    assert back[1:3].isnan().all()
    assert back[3, 1] == (6 * 448 if format == "nvfp4" else pytest.approx(1e30, rel=0.2))
    assert back[4].tolist() == pytest.approx([1] * size, rel=0.04)
    # The squares of such sums overflow, as they do in torch.
    for row, expected in [(0.0, 0), (1e30, 0), (torch.nan, torch.nan)]:
        x = torch.tensor([[row], [1.0]], dtype=torch.bfloat16).repeat(1, size)
        results = on_device(ctx, norm_quant)(x, None, x[1], 0.0, None, scale, format=format)
        back = reference_blocks.dequantize(*results[:2], format)
        torch.testing.assert_close(back[0], torch.full([size], float(expected)), equal_nan=True)
        assert back[1].isfinite().all()


@pytest.mark.parametrize("format", SIZES)
@on_ranks(2)
def test_torchao_gives_the_same_bytes(ctx, format):
    """Its NVFP4 rounds as ours does only for a global scale that is a power of two."""
    pytest.importorskip("torchao", reason="needs torchao")
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    x, weight = inputs(ctx, (150, 1152), torch.bfloat16)[ctx.rank], torch.ones(1152).bfloat16()
    scale = scale_for(format, 32.0)
    for layout in ("linear", "swizzled"):
        options = {"format": format, "scale_layout": layout, "keep_normed": True}
        *ours, _, normed = on_device(ctx, norm_quant)(x, None, weight, EPS, None, scale, **options)
        if format == "nvfp4":
            scales, codes = nvfp4_tensor.nvfp4_quantize(normed, 16, 1 / scale[0])
        else:
            dtype = torch.float4_e2m1fn_x2 if format == "mxfp4" else FP8
            upward = mx_tensor.ScaleCalculationMode.RCEIL
            scales, codes = mx_tensor.to_mx(normed, dtype, SIZES[format], upward)
        scales = scales.view(torch.uint8)
        theirs = codes, utils.to_blocked(scales) if layout == "swizzled" else scales
        for actual, expected in zip(ours, theirs, strict=True):
            assert torch.equal(*(each.flatten().view(torch.uint8) for each in (actual, expected)))


@on_ranks(2)
def test_bad_arguments_leave_it_usable(ctx):
    x = torch.ones(2, 160, device=ctx.device)
    usual = {"input": x, "residual": None, "weight": x[0], "eps": EPS, "format": "mxfp4"}
    for odd, message in [
        ({"format": "fp4"}, "format 'fp4' is not supported; use one of 'nvfp4'"),
        ({"scale_layout": "tiled"}, "scale_layout 'tiled'"),
        ({"format": "fp8_ue8m0"}, "blocks of 128 elements, and those of input have 160"),
        ({"input": x[:, :0], "weight": x[0, :0]}, "those of input have 0"),
        ({"input": x[0, 0]}, "input must be floating and have a dimension"),
        ({"weight": x[0, :32]}, "weight has shape"),
        ({"format": "nvfp4"}, "needs a global_scale"),
        ({"global_scale": x[0, :1]}, "takes no global_scale"),
        ({"format": "nvfp4", "global_scale": x[0, :2]}, "global_scale must be one float32"),
        ({"format": "nvfp4", "global_scale": x[0, 0].half()}, "global_scale must be one float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            norm_quant(**usual | odd)
    assert (norm_quant(**usual)[2] == 2).all()
    with pytest.raises(RuntimeError, match="rmsnorm_quant has no gradient"):
        norm_quant(**usual | {"input": x.clone().requires_grad_()})[2].sum().backward()


@on_ranks(2)
def test_ranks_that_disagree_all_raise(ctx):
    x = torch.ones(4, 128, device=ctx.device)
    for odd in [{"format": "mxfp4"}, {"scale_layout": "swizzled"}]:
        options = {"format": "mxfp8", "group_name": "doomed"} | (odd if ctx.rank else {})
        with (
            mylib.init(device=ctx.device, name="doomed") as comm,
            pytest.raises(RuntimeError, match=r"disagree.*rmsnorm_quant"),
        ):
            _ = norm_quant(x, x, x[0], EPS, **options), comm.check()


@on_ranks(3)
def test_a_codec_changes_only_the_sums(ctx):
    x, residual, weight, _ = arguments_for(ctx, 70)
    for codec in ("int8", "fp8", "lossless"):
        normed, sums = norm(x, residual, weight, EPS, codec=codec)
        results = norm_quant(x, residual, weight, EPS, format="mxfp8", codec=codec)
        assert_same_bits(results[2], sums)
        assert_quantized(results, normed, "mxfp8", None)


def all_formats(x, residual, weight, scale, **group):
    return [
        norm_quant(
            *(x, residual, weight, EPS, None, scale if format == "nvfp4" else None),
            format=format,
            scale_layout=["swizzled", "linear", "swizzled", "packed"][turn],
            keep_normed=turn < 2,
            **group,
        )
        for turn, format in enumerate(SIZES)
    ]


def arguments_for(ctx, rows):
    x, residual = inputs(ctx, (rows, 256), torch.bfloat16)[ctx.rank], random((rows, 256))
    tensors = x, residual.bfloat16(), random((256,), torch.bfloat16), scale_for("nvfp4")
    return [each.to(ctx.device) for each in tensors]


def assert_all_same(results, expected):
    for actual, right in zip(*map(itertools.chain.from_iterable, (results, expected)), strict=True):
        assert_same_codes(actual, right)


@on_ranks(2, 3, 8, timeout=600)
def test_one_compiled_graph_serves_all_sizes(ctx):
    compiled = torch.compile(all_formats, fullgraph=True, dynamic=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 130):
            arguments = arguments_for(ctx, rows)
            assert_all_same(compiled(*arguments), all_formats(*arguments))


@needs_gpu
@on_ranks(2, 3, 8)
def test_in_a_graph(ctx):
    arguments = arguments_for(ctx, 5)
    graph, results = capture(lambda: all_formats(*arguments))
    for turn in range(3):
        arguments[0].normal_()
        arguments[-1].fill_(10.0**turn)
        results[0][1].view(torch.uint8).fill_(255)
        graph.replay()
        assert_all_same(results, all_formats(*arguments))


@needs_gpu
@on_ranks(2, 3, 8, timeout=600)
def test_nccl_gives_the_same_bits_compiled_and_in_a_graph(ctx):
    arguments = arguments_for(ctx, 5)
    with connect(ctx, "nccl", deterministic=True) as comm, torch.no_grad():
        compiled = torch.compile(
            lambda: all_formats(*arguments, group_name=comm.name), fullgraph=True
        )
        compiled()
        graph, results = capture(compiled)
        graph.replay()
        assert_all_same(results, all_formats(*arguments))
        comm.check()
        del graph
        dist.barrier()
