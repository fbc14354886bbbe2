"""Every form of the norm on a GPU gives the CPU engine's bits, which test_norm.py checks."""

import itertools
from random import Random

import pytest
import torch

import mylib
from every_call import connect
from mylib import _torch_private, _tuning
from mylib.testing import on_ranks
from reference import MIB, WORLD_SIZES, assert_same_bits, lag, needs_gpu, random
from test_graphs import capture
from test_layouts import LAYOUTS, stored_as
from test_norm import EPS, norm, norm_fp8

pytestmark = needs_gpu

# Between them: all three exchanges, rows in one block and in many, and uneven slices.
SHAPES = [
    *((rows, 4096) for rows in (1, 3, 17, 53, 131, 300)),
    *((rows, 8192) for rows in (1, 9, 45, 150)),
    *((5, 16384), (75, 16384), (2, 32768), (23, 5120), (210, 2880), (1000, 576), (5000, 8)),
    *((7, 384), (3, 64), (3, 40000), (5, 1001)),
]


def forms(width):
    yield norm, {}
    yield norm_fp8, {}
    yield norm_fp8, {"scale": torch.tensor(0.02)}
    for size in (128, 8, 512):
        if width % size == 0:
            yield norm_fp8, {"block_size": size}


def arguments_for(ctx, shape, dtype, turn):
    generator = torch.Generator("cuda").manual_seed(turn)
    shared = torch.randn([2, *shape], generator=generator, device="cuda").to(dtype).cpu()
    return {
        "input": shared[0].roll(ctx.rank + 1) * (ctx.rank + 1),
        "residual": None if turn % 4 == 3 else shared[1],
        "weight": random(shape[-1:], torch.float32 if turn % 3 == 2 else dtype, turn),
        "bias": random(shape[-1:], dtype, turn + 1) if turn % 2 else None,
        "weight_offset": float(turn % 5 == 0),
        "eps": EPS,
    }


def stored(arguments, layout="dense"):
    return {
        name: stored_as(layout, value, "cuda") if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


def assert_all_equal(results, expected, label):
    for result, right in zip(results, expected, strict=True):
        assert result.stride() == right.stride(), label
        assert_same_bits(result.float(), right.float().cuda(), label)


def assert_as_on_the_cpu(operator, arguments, layout, label):
    """That holds for the planner's choice, and for the fused form, which max_blocks selects."""
    expected = operator(**arguments)
    for group in ("", "fused"):
        assert_all_equal(operator(**stored(arguments, layout), group_name=group), expected, label)


@on_ranks(*WORLD_SIZES, timeout=300)
def test_all_kernels(ctx):
    mylib.init(device="cpu")
    mylib.init(name="fused", max_blocks=64)
    dtypes = itertools.cycle([torch.bfloat16, torch.float16, torch.bfloat16, torch.float32])
    for turn, shape in enumerate(SHAPES + SHAPES[::-1]):
        arguments = arguments_for(ctx, shape, next(dtypes), turn)
        layout = "dense" if turn % 3 else LAYOUTS[(turn + ctx.rank) % len(LAYOUTS)]
        for operator, options in forms(shape[1]):
            assert_as_on_the_cpu(operator, arguments | options, layout, f"{shape} {turn} {options}")


@on_ranks(*WORLD_SIZES, timeout=300)
def test_the_plain_kernels(ctx):
    mylib.init(device="cpu")
    mylib.init(name="fused", max_blocks=64)
    for turn, shape in enumerate(SHAPES):
        dtype = torch.float16 if turn % 2 else torch.bfloat16
        weight = random(shape[-1:], dtype, turn)
        arguments = arguments_for(ctx, shape, dtype, turn) | {"bias": None, "weight": weight}
        assert_as_on_the_cpu(norm, arguments, "dense", f"{shape} {dtype}")


@on_ranks(1, timeout=300)
def test_rows_that_a_block_holds(ctx):
    """One rank alone fuses nothing. The widths are on both sides of each kernel's limit."""
    mylib.init(device="cpu")
    shapes = [(3, 8), (20_000, 8), (5, 2056), (3, 4096), (3, 4104), (2, 8192), (2, 8200)]
    for turn, shape in enumerate(shapes * 2):
        dtype = torch.float16 if turn % 2 else torch.bfloat16
        arguments = arguments_for(ctx, shape, dtype, turn) | {"weight": random(shape[1:], dtype)}
        for operator, options in forms(shape[1]):
            results = operator(**stored(arguments | options))
            assert_all_equal(results, operator(**arguments, **options), f"{shape} {options}")


@on_ranks(3, 8, timeout=300)
def test_a_few_rows_in_two_shots(ctx):
    """Some ranks own no row, and the narrow rows' kernels call the roll."""
    mylib.init(device="cpu")
    tuning = _tuning.Tuning("cuda", "", [_tuning.Range(MIB, "push_two_shot")])
    shapes = itertools.product([1, 2, 7, 13], [8, 1000, 4096, 8192])
    with mylib.init(name="twice", tuning=tuning) as comm:
        for turn, shape in enumerate(shapes):
            arguments = arguments_for(ctx, shape, torch.bfloat16, turn // 2)
            assert comm.explain(arguments["input"].cuda()).kernel == "push_two_shot"
            for operator, options in itertools.islice(forms(shape[1]), 4):
                results = operator(**stored(arguments | options), group_name=comm.name)
                assert_all_equal(results, operator(**arguments, **options), f"{shape} {options}")


@pytest.mark.parametrize(
    "shape", [(1, 32768), (1, 8192), (4, 8192), (7, 8192), (1500, 72), (300, 2056)], ids=str
)
@on_ranks(4, 8)
def test_a_late_ranks_blocks_find_room_on_a_shared_gpu(ctx, shape):
    """A row's blocks wait for each other, so all must run while the peers hold their places. The
    last two shapes can get a second kernel, which starts early and could fill the GPU."""
    x = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    own = Random(ctx.rank)

    def queue():
        results = []
        for _ in range(200):
            if own.random() < 0.05:
                _torch_private.hold_gpu(own.randrange(own.choice([3000, 30_000, 300_000])))
            results.append(norm(x, x, x[0], EPS, group_name="late")[1].clone())
        return results

    with mylib.init(name="late", timeout=10) as comm:
        graph, results = capture(queue)
        for _ in range(50):
            graph.replay()
        comm.check()
    assert (torch.stack(results) == ctx.world_size + 1).all()


@pytest.mark.parametrize("route", ["default", "host", "nccl"])
@on_ranks(2, timeout=300)
def test_routes_codecs_and_chunks(ctx, route):
    mylib.init(device="cpu")
    with connect(ctx, route, deterministic=True, max_bytes=64 * MIB) as comm:
        for turn, (shape, dtype, codec) in enumerate(
            [
                ((3, 4096), torch.bfloat16, "none"),
                ((2500, 7168), torch.bfloat16, "none"),
                ((30, 4096), torch.float16, "int4"),
                ((30, 4096), torch.float64, "none"),
            ]
        ):
            arguments = arguments_for(ctx, shape, dtype, turn) | {"codec": codec}
            for operator, options in itertools.islice(forms(shape[1]), 4):
                results = operator(**stored(arguments | options), group_name=comm.name)
                assert_all_equal(results, operator(**arguments, **options), f"{shape} {options}")


@on_ranks(4)
def test_replays_with_a_slow_rank_and_an_input_that_peers_read_in_place(ctx):
    mylib.init(device="cpu")
    for rows in (2, 40, 400):
        static = stored(arguments_for(ctx, (rows, 8192), torch.bfloat16, 0))
        static["input"] = ctx.comm.empty((rows, 8192), torch.bfloat16)
        graph, results = capture(lambda static=static: norm(**static) + norm_fp8(**static))
        for turn in range(4):
            static["input"].normal_()
            on_cpu = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in static.items()}
            lag(ctx, turn, 0.002)
            graph.replay()
            static["input"].fill_(torch.nan)
            assert_all_equal(results, norm(**on_cpu) + norm_fp8(**on_cpu), f"{rows} {turn}")


@on_ranks(2)
def test_scaled_mm_takes_each_kind_of_scale(ctx):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("torch has all three kinds only on Hopper")
    arguments = stored(arguments_for(ctx, (128, 1024), torch.bfloat16, 0))
    weight = torch.randn(256, 1024, device="cuda").to(torch.float8_e4m3fn)
    exact = norm(**arguments)[0].double() @ weight.double().T / 2
    halves = torch.full((256, 8), 0.5, device="cuda")
    for options, weight_scale in [
        ({"scale": halves[0, 0] * 2}, halves[0, 0]),
        ({}, halves[:, :1].T.contiguous()),
        ({"block_size": 128}, halves[:2].T),
    ]:
        codes, scales, _ = norm_fp8(**arguments, **options)
        product = torch._scaled_mm(codes, weight.T, scales, weight_scale, out_dtype=torch.bfloat16)
        assert (product - exact).norm() < 0.05 * exact.norm(), options
