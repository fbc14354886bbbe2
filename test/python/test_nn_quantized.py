"""The linear layers of mylib.nn with an activation, a norm and quantized weights."""

import functools
import io
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import mylib
from mylib.nn import ColumnParallelLinear, RowParallelLinear
from mylib.testing import on_ranks
from reference import assert_same_bits, assert_same_bytes, random
from reference_weights import KINDS, exact_weight, silu_mul, values_of
from test_linear import whole_numbers

FORMATS = [
    *({"weight_format": "fp8", "granularity": each} for each in ("tensor", "row", "block")),
    {"weight_format": "int4"},
]


def whole_layer(ctx, columns, rows, dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    return nn.Linear(columns, rows).to(ctx.device, dtype)


def own_part(ctx, layer, x, parts=1):
    """Returns the columns of a whole input that a row-parallel layer takes."""
    begin, end = (layer.in_features * rank // ctx.world_size for rank in (ctx.rank, ctx.rank + 1))
    return x.unflatten(-1, (parts, -1))[..., begin:end].flatten(-2)


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(3, timeout=600)
def test_gradients_through_the_activation_and_the_norm(ctx, compiled):
    whole = whole_layer(ctx, 7, 5, torch.float64)
    x, residual, gains = (
        random(shape, torch.float64, seed).to(ctx.device).requires_grad_()
        for seed, shape in enumerate([(2, 3, 14), (2, 3, 5), (5,)])
    )
    sums = whole(silu_mul(x)) + residual
    expected = functional.rms_norm(sums, [5], gains + 1, 1e-3), sums
    layer = RowParallelLinear.from_module(whole, activation="silu_mul", input_is_parallel=False)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    outputs = call(x, residual=residual, norm_weight=gains, eps=1e-3, weight_offset=1.0)
    assert_close(outputs, expected)
    assert_close(call(x), sums - residual)
    found, wanted = (
        list(torch.autograd.grad((a.sin() + b.cos()).sum(), [x, residual, gains, m.bias, m.weight]))
        for (a, b), m in [(outputs, layer), (expected, whole)]
    )
    assert_close(found, [*wanted[:-1], own_part(ctx, layer, wanted[-1])])


@on_ranks(1, 3)
def test_from_module_quantizes_each_ranks_part(ctx):
    """No width here is whole groups of int4."""
    whole, x = whole_layer(ctx, 200, 70), random((2, 400), torch.bfloat16).to(ctx.device)
    for options in FORMATS:
        limit = 0.12 if options["weight_format"] == "int4" else 0.04
        column = ColumnParallelLinear.from_module(whole, gather_output=True, **options)
        gated = functools.partial(RowParallelLinear.from_module, activation="silu_mul", **options)
        row, from_whole = gated(whole), gated(whole, input_is_parallel=False)
        assert [name for name, _ in row.named_buffers()] == ["weight", "weight_scale"]
        assert not any(each.requires_grad for each in row.parameters())
        for result, expected in [
            (column(x[:, :200]), whole(x[:, :200])),
            (row(own_part(ctx, row, x, 2)), whole(silu_mul(x))),
        ]:
            assert 0 < (result - expected).norm() < limit * expected.norm(), options
        assert_same_bits(from_whole(x), result)
        assert_same_bits(from_whole(x, norm_weight=whole.bias.detach())[1], result)


@on_ranks(2, 3)
def test_from_quantized_changes_no_value(ctx):
    """With 128 features, some ranks have none."""
    for kind, (rows, columns) in itertools.product(KINDS, [(384, 640), (128, 128)]):
        weight = [each.to(ctx.device) for each in exact_weight(kind, rows, columns, 0)]
        values = values_of(*exact_weight(kind, rows, columns, 0), kind[0]).to(ctx.device)
        x = torch.eye(columns, dtype=torch.float16, device=ctx.device)
        bias = whole_numbers(torch.float16, ctx.device)((rows,), 1)
        options = {"weight_format": kind[0], "multiple_of": 128}
        for layer in (
            ColumnParallelLinear.from_quantized(*weight, bias, gather_output=True, **options),
            RowParallelLinear.from_quantized(*weight, bias, input_is_parallel=False, **options),
        ):
            assert (layer.out_features, layer.in_features) == (rows, columns)
            assert torch.equal(layer(x).double(), values.T + bias), kind


@on_ranks(3)
def test_a_single_block_may_be_cut_anywhere(ctx):
    packed, scale = (each.to(ctx.device) for each in exact_weight(("fp8", "block"), 2, 64, 0))
    x = torch.eye(64, dtype=torch.float16, device=ctx.device)
    for layer in (
        ColumnParallelLinear.from_quantized(packed, scale, weight_format="fp8", gather_output=True),
        RowParallelLinear.from_quantized(
            packed, scale, weight_format="fp8", input_is_parallel=False
        ),
    ):
        assert torch.equal(layer(x).float(), packed.float().T * scale)


@on_ranks(2)
def test_state_dicts_pickles_and_conversions(ctx):
    x = random((3, 256), torch.float16).to(ctx.device)
    whole = whole_layer(ctx, 256, 256, torch.float16)
    for kind, options in itertools.product([ColumnParallelLinear, RowParallelLinear], FORMATS):
        layer = kind.from_module(whole, **options)
        own = x if kind is ColumnParallelLinear else own_part(ctx, layer, x)
        torch.save(layer.state_dict(), stored := io.BytesIO())
        state = torch.load(io.BytesIO(stored.getvalue()))
        with torch.device("meta"):
            loaded = kind(256, 256, dtype=torch.float16, **options)
        loaded.to_empty(device=ctx.device).reset_parameters()
        assert not loaded(own).any()
        loaded.load_state_dict(state)
        torch.save(layer, stored := io.BytesIO())
        for other in (loaded, torch.load(io.BytesIO(stored.getvalue()), weights_only=False)):
            assert_same_bits(other(own), layer(own))
        for convert in (layer.double, layer.bfloat16, functools.partial(layer.type, torch.half)):
            convert()
            assert_same_bytes(layer.weight, state["weight"])
            assert_same_bytes(layer.weight_scale, state["weight_scale"])
        others = [each for each in [*FORMATS, {}] if each != options]
        for other in [*others, *[options | {"dtype": torch.bfloat16}] * (options == FORMATS[-1])]:
            with pytest.raises(RuntimeError, match="was saved with"):
                kind(256, 256, device=ctx.device, **other).load_state_dict(state)


@on_ranks(2)
def test_a_layer_that_was_pickled_before_it_had_these_options(ctx):
    layer = RowParallelLinear.from_module(whole_layer(ctx, 4, 3))
    x = torch.ones(2, dtype=torch.bfloat16, device=ctx.device)
    expected = layer(x)
    for name in ("_weight_format", "_granularity", "_activation"):
        del vars(layer)[name]
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), expected)


class Activated(RowParallelLinear):
    """Its attributes have the names of the layer's options."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.activation, self.weight_format, self.granularity = nn.ReLU(), "its own", 1

    def forward(self, input):
        return self.activation(super().forward(input))


@on_ranks(2)
def test_a_subclass_keeps_its_own_attributes(ctx):
    whole, x = whole_layer(ctx, 4, 9, torch.float64), random((4,), torch.float64).to(ctx.device)
    assert_close(Activated.from_module(whole, input_is_parallel=False)(x), whole(x).relu())


@on_ranks(2)
def test_data_parallelism_refuses_a_sharded_bias(ctx):
    mesh = dist.init_device_mesh(ctx.device.type, (2,))
    for wrap in (replicate, functools.partial(fully_shard, mesh=mesh), DistributedDataParallel):
        whole = whole_layer(ctx, 8, 8)
        model = nn.Sequential(whole, ColumnParallelLinear.from_module(whole, weight_format="fp8"))
        with pytest.raises(ValueError, match=r"mix (up the shards|them up)"):
            wrap(model)(torch.ones(8, dtype=torch.bfloat16, device=ctx.device))


@on_ranks(2, timeout=600)
def test_under_autocast_and_compile(ctx):
    model = nn.Sequential(*(whole_layer(ctx, 256, 256, torch.float32, seed) for seed in (0, 1)))
    x = random((3, 256)).to(ctx.device)
    expected = model(x)
    plan = {
        "0": functools.partial(ColumnParallelLinear.from_module, weight_format="fp8"),
        "1": functools.partial(RowParallelLinear.from_module, weight_format="int4"),
    }
    mylib.nn.parallelize(model, plan)
    with torch.autocast(ctx.device.type, torch.bfloat16):
        result = model(x)
        assert_same_bits(torch.compile(model, fullgraph=True)(x), result)
    assert (result - expected).norm() < 0.12 * expected.norm()


@on_ranks(2)
def test_shared_weights_with_other_scales_are_not_tied(ctx):
    model = nn.Sequential(*(whole_layer(ctx, 256, 256).requires_grad_(False) for _ in range(2)))
    model[1].weight = model[0].weight
    makers = [functools.partial(ColumnParallelLinear.from_module, **each) for each in FORMATS[:2]]
    x = random((3, 256), torch.bfloat16).to(ctx.device)
    expected = [make(model[0])(x) for make in makers]
    mylib.nn.parallelize(model, dict(zip("01", makers, strict=True)))
    assert_close([layer(x) for layer in model], expected, rtol=0, atol=0)


@on_ranks(2)
def test_bad_arguments(ctx):
    whole = whole_layer(ctx, 384, 384)
    for options, message in [
        ({"weight_format": "int8"}, "weight_format 'int8' is not supported"),
        ({"granularity": "block"}, "granularity is for 'fp8'"),
        ({"weight_format": "fp8", "dtensor": True}, "dtensor cannot go with a quantized weight"),
        ({"activation": "gelu"}, "activation 'gelu' is not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            RowParallelLinear.from_module(whole, **options)
    int4, blocks = (mylib.quantize_weight(whole.weight, *f) for f in [["int4"], ["fp8", "block"]])
    for kind, arguments, format, message in [
        (RowParallelLinear, int4, "int4", "would cut a group of 128"),
        (ColumnParallelLinear, blocks, "fp8", "would cut a group of 128"),
        (RowParallelLinear, int4, "fp8", "packed must be"),
        (RowParallelLinear, int4, "dense", "weight_format must be"),
        (RowParallelLinear, (*int4, whole.bias[1:]), "int4", "bias must have the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            kind.from_quantized(*arguments, weight_format=format)
    layer = RowParallelLinear.from_module(whole, weight_format="fp8", activation="silu_mul")
    x = torch.ones(384, dtype=torch.bfloat16, device=ctx.device, requires_grad=True)
    for call, message in [
        (lambda: layer(x[:192]), "input must have 384 features"),
        (lambda: layer(x.float()), "input must be bfloat16 or float16"),
        (lambda: layer(x.half()), "the dtype of any bias"),
        (lambda: layer(x, residual=x), "residual is only for"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="no gradient with a quantized weight"):
        layer(x).sum().backward()
