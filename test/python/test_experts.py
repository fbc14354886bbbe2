"""The allreduce that first combines the outputs of each rank's experts."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist

import mylib
from every_call import connect
from mylib.testing import on_ranks
from reference import FLOATS, assert_same_bits, needs_gpu, random, reduce
from test_graphs import capture
from test_layouts import LAYOUTS, stored_as
from test_norm import EPS, assert_within_tolerance, norm, normalized

moe = torch.ops.mylib.car_moe_allreduce
moe_norm = torch.ops.mylib.car_moe_allreduce_rmsnorm


def combined(expert_out, rows, weights, shared=None, routed_scale=1.0):
    wide = torch.promote_types(expert_out.dtype, torch.float32)
    padded = torch.cat([expert_out, expert_out.new_zeros(1, expert_out.shape[1])]).to(wide)
    sums = torch.zeros(len(rows), expert_out.shape[1], dtype=wide)
    for row, weight in zip(rows.T.long(), weights.T.to(wide), strict=True):
        sums = (sums + weight[:, None] * padded[row]).where(row[:, None] >= 0, sums)
    sums = torch.tensor(routed_scale, dtype=wide) * sums
    return (sums if shared is None else sums + shared.to(wide)).to(expert_out.dtype)


def experts_of(rank, tokens, width, dtype, choices=8, seed=0):
    """Ranks differ in all that they may. Token 0 has no expert on rank 0."""
    seed = 10 * seed + rank
    generator = torch.Generator().manual_seed(seed)
    count, shape = (3 + rank) * tokens, (tokens, max(choices - rank % 2, 0))
    rows = torch.randint(-count // 2 - 1, max(count, 1), shape, generator=generator).clamp(min=-1)
    rows[: rank == 0] = -1
    weights = torch.rand(shape, generator=generator).where(rows >= 0, torch.nan)
    return (
        random((count, width), dtype, seed),
        rows.to(torch.int32 if seed % 3 else torch.int64),
        weights,
        random((tokens, width), dtype, seed + 1) if rank % 3 != 1 else None,
    )


def to(device, tensors, layout="dense"):
    return [None if each is None else stored_as(layout, each, device) for each in tensors]


def test_schemas():
    start = "Tensor expert_out, Tensor rows, Tensor weights, Tensor? shared"
    assert [str(operator.default._schema) for operator in (moe, moe_norm)] == [
        f'mylib::car_moe_allreduce({start}=None, *, float routed_scale=1., str group_name="") '
        "-> Tensor",
        f"mylib::car_moe_allreduce_rmsnorm({start}, Tensor? residual, Tensor norm_weight, "
        'float eps, *, float routed_scale=1., float weight_offset=0., str group_name="") '
        "-> (Tensor normed, Tensor residual_out)",
    ]


def check_shapes(ctx, shapes, **group):
    dtypes = [torch.bfloat16, torch.bfloat16, *FLOATS]
    for turn, ((tokens, width, choices), dtype) in enumerate(itertools.product(shapes, dtypes)):
        everyone = [
            experts_of(r, tokens, width, dtype, choices, turn) for r in range(ctx.world_size)
        ]
        scale, label = [1.0, 2.3][turn % 2], f"{tokens} x {width} {dtype}"
        total = reduce([combined(*each, scale) for each in everyone])
        layout = LAYOUTS[(turn + ctx.rank) % len(LAYOUTS)] if turn % 6 == 1 else "dense"
        own = to(ctx.device, everyone[ctx.rank], layout)
        assert_same_bits(moe(*own, routed_scale=scale, **group), total, label)

        residual = random(total.shape, dtype, 7) if turn % 4 else None
        weight = random((width,), torch.float32 if turn % 5 == 4 else dtype, 8)
        others, options = (
            to(ctx.device, [residual, weight], layout),
            {"weight_offset": 1.0, **group},
        )
        normed, sums = moe_norm(*own, *others, EPS, routed_scale=scale, **options)
        assert_same_bits(sums, total if residual is None else total + residual, label)
        assert_within_tolerance(normed.cpu(), normalized(sums.cpu(), weight, 1.0))
        x = combined(*everyone[ctx.rank], scale).to(ctx.device)
        assert_same_bits(normed, norm(x, *others, EPS, **options)[0], label)


@on_ranks(1, 2, 3, 8, timeout=300)
def test_the_bits_are_those_of_combining_and_then_summing(ctx):
    shapes = [(1, 4096, 8), (5, 37, 3), (9, 264, 11), (0, 64, 8), (3, 0, 2), (4, 64, 0)]
    if ctx.device.type == "cuda":
        shapes += [(3, 7168, 8), (13, 4096, 8), (64, 7168, 8), (1, 16384, 2), (300, 4096, 4)]
        shapes += [(2, 512, 17), (2, 256, 33)]
    check_shapes(ctx, shapes)


@needs_gpu
@pytest.mark.parametrize("route", ["host", "nccl"])
@on_ranks(2, 3, 8, timeout=300)
def test_other_routes_give_the_same_bits(ctx, route):
    with connect(ctx, route, deterministic=True) as comm:
        check_shapes(ctx, [(3, 264, 8), (40, 4096, 2)], group_name=comm.name)


@on_ranks(2)
def test_the_experts_are_added_in_float32_and_in_order(ctx):
    """In bfloat16 the small terms would vanish, and in another order the first would."""
    for values, expected in [
        ([256] + [1] * 8, 264),
        ([2**30, -(2**30), 1], 1),
        ([1, 2**30, -(2**30)], 0),
    ]:
        outputs = torch.tensor(values).bfloat16()[:, None].repeat(1, 8)
        rows = torch.arange(len(values))[None]
        result = moe(*to(ctx.device, [outputs, rows, torch.ones(rows.shape)]))
        assert (result == 2 * expected).all()


@on_ranks(2)
def test_special_values_stay_in_their_tokens_and_columns(ctx):
    outputs = torch.tensor([0, torch.nan, 1e30, 1, 3e38]).bfloat16()[:, None].repeat(1, 16)
    outputs[1, 1:] = 1
    rows = torch.tensor([[0, 0], [1, 3], [2, 2], [-1, 3], [4, 4], [-1, -1]])
    arguments = to(ctx.device, [outputs, rows, torch.ones(6, 2)])
    expected = torch.tensor([0, 4, 1e30, 2, torch.inf, 0]).bfloat16()[:, None].repeat(1, 16)
    expected[1, 0], expected[2] = torch.nan, 4 * expected[2]
    assert_same_bits(moe(*arguments), expected)
    normed, _ = moe_norm(*arguments, None, None, arguments[0][3], 0.0)
    assert normed[[0, 3, 5], 0].tolist() == [0, 1, 0]
    assert normed[1].isnan().all()


@on_ranks(2)
def test_outputs_in_the_first_columns_of_a_wider_matrix(ctx):
    for first, padding in [(0, 8), (8, 16), (3, 5)]:
        everyone = [experts_of(rank, 4, 64, torch.bfloat16) for rank in range(2)]
        outputs, *others = everyone[ctx.rank]
        wider = torch.nn.functional.pad(outputs, (first, padding), value=torch.nan).to(ctx.device)
        result = moe(wider[:, first : first + 64], *to(ctx.device, others))
        assert_same_bits(result, reduce([combined(*each) for each in everyone]))


@pytest.mark.parametrize("width", [7, 64, 512])
@on_ranks(2)
def test_a_row_out_of_range_spoils_its_token_and_raises_on_its_rank(ctx, width):
    ones = functools.partial(torch.ones, device=ctx.device)
    outputs, weights = ones(3, width, dtype=torch.bfloat16), ones(4, 2)
    calls = [
        lambda rows: moe(outputs, rows, weights),
        lambda rows: moe_norm(outputs, rows, weights, None, None, outputs[0], EPS)[1],
    ]
    refusals = ctx.comm.stats()["refusals"]
    for call, bad in itertools.product(calls, [3, -2, 2**32, -(2**63)]):
        rows = ones(4, 2, dtype=torch.int64)
        if ctx.rank == 0:
            rows[2, 1] = bad
            with pytest.raises(IndexError, match=f"rows has {bad} at position 5, .* has 3 rows"):
                _ = call(rows), ctx.comm.check()
        else:
            result = call(rows)
            ctx.comm.check()
            assert result[2].isnan().all()
            assert (result[[0, 1, 3]] == 4).all()
        assert (call(torch.ones_like(rows)) == 4).all()
        dist.barrier()
    assert ctx.comm.stats()["refusals"] == refusals


@on_ranks(2)
def test_a_late_choice_of_a_narrow_token_is_reported_too(ctx):
    outputs = torch.ones(3, 64, dtype=torch.bfloat16, device=ctx.device)
    rows = torch.tensor([[0] * 9 + [3]], device=ctx.device)
    with pytest.raises(IndexError, match="rows has 3 at position 9"):
        _ = moe_norm(outputs, rows, rows.float(), None, None, outputs[0], EPS), ctx.comm.check()


@on_ranks(2)
def test_bad_arguments_leave_it_usable(ctx):
    x, rows = torch.ones(4, 8, device=ctx.device), torch.zeros(4, 2, device=ctx.device).long()
    usual = {"expert_out": x, "rows": rows, "weights": x[:, :2], "shared": x}
    of_norm = {"residual": x, "norm_weight": x[0], "eps": EPS}
    for odd, message in [
        ({"expert_out": x[0]}, "expert_out must be a floating matrix"),
        ({"expert_out": x.int()}, "expert_out must be a floating matrix"),
        ({"rows": rows[0]}, "rows must be a matrix of int32 or int64"),
        ({"rows": rows.float()}, "rows must be a matrix of int32 or int64"),
        ({"weights": x}, r"weights is float32 \[4, 8\]; .* shape of rows, \[4, 2\]"),
        ({"weights": x[:, :2].half()}, "weights is float16"),
        ({"shared": x[:2]}, r"shared is float32 \[2, 8\]"),
        ({"shared": x.half()}, "shared is float16"),
        ({"routed_scale": float("nan")}, "routed_scale must be a finite"),
    ]:
        for call in (moe, functools.partial(moe_norm, **of_norm)):
            with pytest.raises(ValueError, match=message):
                call(**usual | odd)
    for name, odd in [("residual", x[:2]), ("norm_weight", x[0, :2]), ("eps", -1.0)]:
        with pytest.raises(ValueError, match=name):
            moe_norm(**usual, **of_norm | {name: odd})
    assert (moe(**usual) == 6).all()
    with pytest.raises(RuntimeError, match="car_moe_allreduce has no gradient"):
        moe(**usual | {"weights": x[:, :2].clone().requires_grad_()}).sum().backward()


@on_ranks(2)
def test_ranks_that_disagree_all_raise(ctx):
    def call(tokens=4, width=8, **options):
        own = to(ctx.device, experts_of(ctx.rank, tokens, width, torch.bfloat16))
        return moe(*own, **options, group_name="doomed")

    for odd in [{"routed_scale": 2.0}, {"tokens": 2, "width": 16}, {"tokens": 0}]:
        with (
            mylib.init(device=ctx.device, name="doomed") as comm,
            pytest.raises(RuntimeError, match=r"disagree.*moe_allreduce"),
        ):
            _ = call(**odd if ctx.rank else {}), comm.check()


def both(expert_out, rows, weights, shared, weight, **group):
    total = moe(expert_out, rows, weights, shared, routed_scale=0.5, **group)
    return total, *moe_norm(expert_out, rows, weights, shared, total, weight, EPS, **group)


def arguments_for(ctx, tokens, seed=0):
    own = experts_of(ctx.rank, tokens, 256, torch.bfloat16, seed=3 * seed)
    return to(ctx.device, [*own, random((256,), torch.bfloat16)])


@on_ranks(2, 3, 8, timeout=600)
def test_one_compiled_graph_serves_all_sizes(ctx):
    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 70):
            arguments = arguments_for(ctx, tokens)
            for result, expected in zip(compiled(*arguments), both(*arguments), strict=True):
                assert_same_bits(result, expected)


@needs_gpu
@on_ranks(2, 3, 8)
def test_a_replay_follows_the_routing(ctx):
    arguments = arguments_for(ctx, 5)
    graph, results = capture(lambda: both(*arguments))
    for seed in (1, 2):
        for static, new in zip(arguments, arguments_for(ctx, 5, seed), strict=True):
            if static is not None:
                static.copy_(new)
        graph.replay()
        for result, expected in zip(results, both(*arguments), strict=True):
            assert_same_bits(result, expected)


@needs_gpu
@on_ranks(2, 3)
def test_a_routing_that_the_call_before_writes_is_followed(ctx):
    """The kernel starts early, and first sees the rows of the replay before."""
    outputs, _, _, shared, gain = arguments_for(ctx, 5)
    bits = torch.zeros(5, 8, device=ctx.device)
    weights = torch.rand_like(bits)

    def route_and_combine():
        # Small integers are subnormal floats, whose sum is exact and is pushed.
        chosen = [torch.ops.mylib.car_allreduce(bits).view(torch.int32)]
        total = moe(outputs, chosen[-1], weights, shared)
        chosen.append(torch.ops.mylib.car_allreduce(bits).view(torch.int32))
        return chosen, total, moe_norm(outputs, chosen[-1], weights, shared, None, gain, EPS)[1]

    graph, (chosen, *results) = capture(route_and_combine)
    for seed in range(20):
        rows = torch.randint(15, (5, 8), generator=torch.Generator().manual_seed(seed)).int()
        bits.copy_((rows * (ctx.rank == 0)).view(torch.float32))
        graph.replay()
        assert torch.equal(chosen[0].cpu(), rows)
        own = combined(outputs.cpu(), rows, weights.cpu(), None if shared is None else shared.cpu())
        for result in results:
            assert_same_bits(result, torch.ops.mylib.car_allreduce(own.to(ctx.device)))


@needs_gpu
@on_ranks(2, 3, 8, timeout=600)
def test_nccl_gives_the_same_bits_compiled_and_in_a_graph(ctx):
    arguments = arguments_for(ctx, 5)
    with connect(ctx, "nccl", deterministic=True) as comm, torch.no_grad():
        compiled = torch.compile(lambda: both(*arguments, group_name=comm.name), fullgraph=True)
        compiled()
        graph, results = capture(compiled)
        graph.replay()
        for result, expected in zip(results, both(*arguments), strict=True):
            assert_same_bits(result, expected)
        comm.check()
        del graph
        dist.barrier()
