"""One answer: the bits of a sum in rank order, on every custom algorithm."""

import itertools
import math

import pytest
import torch

import mylib
from mylib.testing import on_ranks
from reference import (
    ALGORITHMS,
    DTYPES,
    FLOATS,
    KIB,
    MIB,
    WORLD_SIZES,
    allreduce,
    allreduce_,
    assert_same_bits,
    check_call,
    inputs,
    lag,
    needs_gpu,
    ops_for,
    random,
    reduce,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(1, *WORLD_SIZES)
def test_every_op_and_algorithm(ctx, dtype):
    for shape in [(3, 43), (9, 4096)]:
        xs = inputs(ctx, shape, dtype)
        for op, algorithm in itertools.product(ops_for(dtype), ALGORITHMS):
            check_call(ctx, xs, op=op, algorithm=algorithm)


@on_ranks(1, *WORLD_SIZES)
def test_bias_is_added_once_before_rounding(ctx):
    shapes = [(), (5,), (7, 129), (2, 5, 768), (150, 1024), (0, 8), (3, 0)]
    for dtype, shape in itertools.product([torch.bfloat16, torch.float64, torch.int32], shapes):
        xs = inputs(ctx, shape, dtype)
        for algorithm, op in zip(ALGORITHMS, ["max", "sum", ops_for(dtype)[-1]], strict=True):
            for bias_shape in (shape, shape[-1:]):
                check_call(ctx, xs, random(bias_shape, dtype, 77), op=op, algorithm=algorithm)


@on_ranks(*WORLD_SIZES)
def test_sizes_around_each_threshold_leave_the_neighbours_alone(ctx):
    thresholds = [size * KIB // 2 for size in (32, 128, 256, 384, 512, 1024)]
    for count in [0, 1, 7, 129] + [edge + step for edge in thresholds for step in (-1, 0, 1)]:
        xs = inputs(ctx, (count + 16,), torch.bfloat16)
        expected = xs[ctx.rank].clone()
        expected[8:-8] = reduce(xs)[8:-8]
        for algorithm in ALGORITHMS:
            x = xs[ctx.rank].to(ctx.device, copy=True)
            allreduce_(x[8:-8], algorithm=algorithm)
            assert_same_bits(x, expected, f"{count} {algorithm}")


@on_ranks(2, 3)
def test_messages_of_several_chunks(ctx):
    xs = inputs(ctx, (35, 250_007))
    for algorithm in ["one_shot", "two_shot"]:
        check_call(ctx, xs, random((250_007,), seed=5), algorithm=algorithm)
    xs = inputs(ctx, (5000, 1000))
    check_call(ctx, xs, random((1000,), seed=5), algorithm="two_shot")
    assert ctx.comm.stats()["workspace_bytes"] <= (128 if ctx.device.type == "cuda" else 32) * MIB


@pytest.mark.slow
@on_ranks(2, timeout=600)
def test_more_than_two_to_the_31_elements(ctx):
    rows, width = 2**31 // 1_000_003 + 1, 1_000_003
    xs = inputs(ctx, (width,), torch.bfloat16)
    x = xs[ctx.rank].to(ctx.device).repeat(rows, 1)
    x[-1] = x[-1].flip(0)
    allreduce_(x, algorithm="two_shot")
    expected = reduce(xs).to(ctx.device)
    assert all(torch.equal(row, expected) for row in x[:-1])
    assert_same_bits(x[-1], expected.flip(0))


@on_ranks(4)
def test_the_order_is_the_ranks(ctx):
    for count, algorithm in itertools.product([1, 200_000], ALGORITHMS):
        x = torch.full((count,), [1e8, 1.0, -1e8, 1.0][ctx.rank], device=ctx.device)
        assert (allreduce(x, algorithm=algorithm) == 1).all()


@on_ranks(2, 3)
def test_every_16_bit_pattern(ctx):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    order = [torch.randperm(2**16, generator=torch.Generator().manual_seed(r)) for r in range(3)]
    for dtype, op, algorithm in itertools.product(FLOATS[1:3], ops_for(torch.half), ALGORITHMS):
        xs = [patterns[order[rank]].view(dtype) for rank in range(ctx.world_size)]
        check_call(ctx, xs, op=op, algorithm=algorithm)


@on_ranks(3)
def test_zeros_subnormals_infinities_and_nans(ctx):
    for dtype in FLOATS:
        limits = torch.finfo(dtype)
        special = [0.0, -0.0, 1.0, limits.max, limits.smallest_normal * limits.eps, math.inf]
        special = torch.tensor([*special, -math.inf, math.nan], dtype=dtype)
        xs = list(torch.cartesian_prod(special, special, special).t().contiguous())
        for op, algorithm in itertools.product(ops_for(dtype), ALGORITHMS):
            check_call(ctx, xs, op=op, algorithm=algorithm)


@on_ranks(2, 8)
def test_data_that_looks_like_an_empty_slot(ctx):
    for dtype, word in itertools.product(DTYPES, [-1, 2**32 - 1, -(2**32)]):
        xs = [torch.full((64,), word).view(dtype)] * ctx.world_size
        check_call(ctx, xs)
        check_call(ctx, [xs[0], *inputs(ctx, xs[0].shape, dtype)[1:]])


@on_ranks(2)
def test_flush_to_zero_on_one_rank_changes_nothing(ctx):
    x = torch.ones(5000, dtype=torch.int32).view(torch.float32).to(ctx.device)
    torch.set_flush_denormal(ctx.rank == 0)
    try:
        result = allreduce(x)
    finally:
        torch.set_flush_denormal(False)
    assert (result.view(torch.int32) == 2).all()


@on_ranks(*WORLD_SIZES)
def test_inputs_may_be_overwritten_and_results_kept(ctx):
    kept = []
    for turn in range(60):
        dtype = [torch.bfloat16, torch.int32, torch.float32][turn % 3]
        xs = inputs(ctx, ([8, 3001, 70_000, 160_000][turn % 4],), dtype, turn)
        kept.append((xs[ctx.rank].to(ctx.device, copy=True), reduce(xs)))
    results = []
    for turn, (x, _) in enumerate(kept):
        lag(ctx, turn % 11, 0.003)
        results.append(allreduce(x, algorithm=ALGORITHMS[turn // 5 % 3]))
        x.fill_(-1)
    for turn, (result, (_, expected)) in enumerate(zip(results, kept, strict=True)):
        assert_same_bits(result, expected, f"call {turn}")


@on_ranks(2)
def test_more_calls_than_a_header_tag_counts(ctx):
    x = torch.zeros(4, device=ctx.device)
    one = torch.ones(4, device=ctx.device)
    with torch.inference_mode():
        x = x.clone()
        for _ in range(2**16 + 10):
            allreduce_(x, one, op="avg")
    assert (x == 2**16 + 10).all()


@needs_gpu
@on_ranks(*WORLD_SIZES)
def test_the_gpu_gives_the_cpu_engines_bits(ctx):
    with mylib.init(device="cpu"):
        for dtype, shape in itertools.product(DTYPES, [(3, 1001), (70, 4096)]):
            x = random(shape, dtype, ctx.rank)
            bias = random(shape[-1:], dtype, 77)
            for op, algorithm in itertools.product(ops_for(dtype), ALGORITHMS):
                on_gpu = allreduce(x.cuda(), bias.cuda(), op=op, algorithm=algorithm)
                assert_same_bits(on_gpu, allreduce(x, bias, op=op), f"{dtype} {op} {algorithm}")


@on_ranks(3)
def test_a_row_gets_the_same_bits_alone_and_in_a_batch(ctx):
    x = random((2048, 5120), torch.bfloat16, ctx.rank).to(ctx.device)
    with mylib.init(device=ctx.device, name="exact", deterministic=True):
        alone, in_batch = (allreduce(rows, group_name="exact") for rows in (x[:1], x))
    assert_same_bits(in_batch[:1], alone)
