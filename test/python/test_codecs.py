"""One answer with a codec too, on every route."""

import contextlib
import itertools

import pytest
import torch

import mylib
from mylib.testing import on_ranks
from reference import (
    FLOATS,
    MIB,
    WORLD_SIZES,
    allreduce,
    allreduce_,
    assert_same_bits,
    inputs,
    lag,
    needs_gpu,
    random,
)
from reference import reduce as exact_reduce
from reference_codec import BLOCK, CASTS, CODECS, awkward_blocks, check_call, reduce
from test_graphs import capture
from test_layouts import LAYOUTS, stored_as

SHOTS = [{"algorithm": "one_shot"}, {"algorithm": "two_shot"}]
# The largest relative error, and the bits of an element on the wire.
LIMITS = {"int8": (0.01, 8.5), "fp8": (0.04, 8.5), "int6": (0.035, 6.5), "int4": (0.12, 4.5)}


@contextlib.contextmanager
def every_route(ctx):
    """Gives the options that take them. Over heaps, one-shot is staged and two-shot is fused."""
    transports = ["host", "nccl"] if ctx.device.type == "cuda" else []
    with contextlib.ExitStack() as stack:
        for transport in transports:
            stack.enter_context(mylib.init(name=transport, transport=transport))
        yield [shots | {"group_name": name} for name in ["", *transports] for shots in SHOTS]


@on_ranks(1, *WORLD_SIZES, timeout=300)
def test_every_codec_dtype_and_route(ctx):
    with every_route(ctx) as routes:
        for codec, dtype in itertools.product(CODECS, FLOATS):
            check_call(ctx, inputs(ctx, (3, 257), dtype), codec, variants=routes)
            xs, bias = inputs(ctx, (11, 1000), dtype), random((1000,), dtype, 77)
            check_call(ctx, xs, codec, bias, op="avg", variants=routes)
            blocks = awkward_blocks(dtype)
            xs = [blocks.roll(rank // 2, 0) for rank in range(ctx.world_size)]
            check_call(ctx, xs, codec, variants=routes)


@on_ranks(2, 3)
def test_odd_sizes_leave_the_neighbours_alone(ctx):
    counts = [0, 1, 7, 33, 100, 255, 1023, 1025, 3073, 70_001]
    for (count, codec), shots in itertools.product(zip(counts, itertools.cycle(CODECS)), SHOTS):
        xs = inputs(ctx, (count + 16,), torch.bfloat16)
        bias = random((count,), torch.bfloat16, 77)
        expected = xs[ctx.rank].clone()
        expected[8:-8] = reduce([x[8:-8] for x in xs], codec, bias=bias)
        x = xs[ctx.rank].to(ctx.device, copy=True)
        allreduce_(x[8:-8], bias.to(ctx.device), codec=codec, **shots)
        assert_same_bits(x, expected, f"{count} {codec} {shots}")


@on_ranks(3)
def test_blocks_tile_the_logical_order(ctx):
    xs, bias = inputs(ctx, (3, 70, 101), torch.float16), random((101,), torch.float16, 77)
    expected = reduce(xs, "int6", bias=bias)
    for layout, shots in itertools.product(LAYOUTS[1:], SHOTS):
        x = stored_as(layout if ctx.rank == 0 else "dense", xs[ctx.rank], ctx.device)
        allreduce_(x, stored_as(layout, bias, ctx.device), codec="int6", **shots)
        assert_same_bits(x, expected, f"{layout} {shots}")


@on_ranks(3, timeout=300)
def test_messages_of_several_chunks(ctx):
    with every_route(ctx) as routes:
        for codec, dtype in zip(
            ["bf16", "int4", "int6"], [torch.half, torch.float, torch.double], strict=True
        ):
            xs = inputs(ctx, (17 * MIB // dtype.itemsize // 1000, 1000), dtype)
            check_call(ctx, xs, codec, random((1000,), dtype, 77), variants=[{}, *routes])


@on_ranks(2, 8)
def test_the_error_is_within_its_bound_at_any_amplitude(ctx):
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(ctx.world_size, 2**16, generator=generator)
    for (codec, (error, bits)), amplitude in itertools.product(LIMITS.items(), [1e-8, 1, 1e4]):
        xs = (normal * amplitude).bfloat16()
        x, exact = xs[ctx.rank].to(ctx.device), xs.double().sum(0)
        result = allreduce(x, codec=codec).cpu()
        assert error / 2 < (result - exact).norm() / exact.norm() <= error, (codec, amplitude)
        plan = ctx.comm.explain(x, codec=codec, algorithm="one_shot")
        assert plan.wire_bytes * 8 == bits * len(x) * (ctx.world_size - 1)


@on_ranks(2)
def test_a_huge_or_non_finite_value_harms_only_its_block(ctx):
    for codec, value in itertools.product(CODECS, [1e30, torch.inf, -torch.inf, torch.nan]):
        x = torch.ones(4, BLOCK, dtype=torch.bfloat16, device=ctx.device)
        x[3] = 0
        clean = allreduce(x, codec=codec)
        x[1, 7] = value if ctx.rank == 1 else 1
        result = allreduce(x, codec=codec)
        assert_same_bits(result[[0, 2, 3]], clean[[0, 2, 3]], codec)
        assert (result[3] == 0).all()
        if value == 1e30 and codec != "fp16":
            assert result[1, 7].item() == pytest.approx(1e30, rel=0.07)
        else:
            assert not (result[1, 7] if codec in CASTS else result[1]).isfinite().any()


@on_ranks(2)
def test_the_largest_numbers_stay_finite_unless_their_sum_overflows(ctx):
    for codec, dtype in itertools.product(LIMITS, [torch.float32, torch.bfloat16]):
        x = torch.zeros(3, BLOCK, dtype=dtype, device=ctx.device)
        x[0, 0] = x[1, 0] = torch.finfo(dtype).min * ctx.rank
        x[1, 1] = torch.finfo(dtype).max * ctx.rank
        x[2, 0] = torch.finfo(dtype).max
        result = allreduce(x, codec=codec)
        assert result[:2].isfinite().all(), (codec, dtype)
        assert result[0, 0].item() == pytest.approx(torch.finfo(dtype).min, rel=0.07)
        assert not result[2].isfinite().any()


@on_ranks(2)
def test_the_backward_has_no_codec(ctx):
    xs, grads = inputs(ctx, (5, 70), seed=1), inputs(ctx, (5, 70), seed=2)

    def forward(x):
        return allreduce(x, codec="int4")

    for function in (forward, torch.compile(forward, fullgraph=True, backend="aot_eager")):
        x = xs[ctx.rank].to(ctx.device, copy=True).requires_grad_()
        y = function(x)
        y.backward(grads[ctx.rank].to(ctx.device))
        assert_same_bits(y, reduce(xs, "int4"))
        assert_same_bits(x.grad, exact_reduce(grads))


@needs_gpu
@on_ranks(2, 3, 8, timeout=300)
def test_replays_on_every_route_give_the_cpu_engines_bits(ctx):
    static = torch.zeros(2_500_003, dtype=torch.bfloat16, device="cuda")
    with every_route(ctx) as routes, mylib.init(device="cpu"):
        calls = [(codec, route, torch.bfloat16) for codec in CODECS for route in routes]
        # Its two-shot is staged too.
        calls += [("int6", route, torch.float64) for route in routes]

        def call_all():
            return [allreduce(static.to(kind), codec=codec, **way) for codec, way, kind in calls]

        graph, results = capture(call_all)
        for turn in range(3):
            x = random(static.shape, static.dtype, 10 * turn + ctx.rank)
            static.copy_(x)
            lag(ctx, turn)
            graph.replay()
            for index, (codec, route, dtype) in enumerate(calls):
                if route is routes[0]:
                    on_cpu = allreduce(x.to(dtype), codec=codec).cuda()
                assert_same_bits(results[index], on_cpu, f"{codec} {route} {dtype}")


@needs_gpu
@on_ranks(2)
def test_a_call_allocates_only_its_output(ctx):
    x = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda").t()
    with every_route(ctx) as routes:
        for route in routes:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            result = allreduce(x, codec="int8", **route)
            assert torch.cuda.max_memory_allocated() - before == x.nbytes
            assert (result == 2).all()
            del result


@on_ranks(4)
def test_calls_of_all_kinds_in_turn_with_a_slow_rank(ctx):
    with every_route(ctx) as routes:
        cases = []
        for turn in range(90):
            codec = ["none", *CODECS, "none"][turn % 7]
            xs = inputs(ctx, ([8, 3001, 20_000, 90_000][turn % 4],), seed=turn)
            expected = exact_reduce(xs) if codec == "none" else reduce(xs, codec)
            cases.append((xs[ctx.rank].to(ctx.device, copy=True), codec, expected))
        results = []
        for turn, (x, codec, _) in enumerate(cases):
            lag(ctx, turn % 11, 0.002)
            results.append(allreduce(x, codec=codec, **routes[turn // 3 % len(routes)]))
            x.fill_(torch.nan)
        for turn, (result, (_, _, expected)) in enumerate(zip(results, cases, strict=True)):
            assert_same_bits(result, expected, f"call {turn}")
