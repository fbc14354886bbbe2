"""torch.compile keeps every call, in program order."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.testing import on_ranks, placement
from reference import (
    KIB,
    WORLD_SIZES,
    allreduce,
    allreduce_,
    assert_same_bits,
    assert_within_rounding,
    inputs,
    needs_gpu,
    reduce,
)

TIMEOUT = 600


def tangle(a, b, rank):
    """Each call has its own size, and the ranks use different results."""
    unused = allreduce(a[:3])
    late = (a * 2).sum(0)
    allreduce_(b)
    scratch = torch.ones(4096, 8, device=a.device)
    allreduce_(scratch)
    first, second = allreduce(late), allreduce(late)
    allreduce_(a[:5] + 1, op="max")
    return (first + second, scratch) if rank == 0 else (unused, b + 1)


def whole_numbers(ctx, shape, seed):
    return [x.round().clamp(-9, 9) for x in inputs(ctx, shape, seed=seed)]


def calls_made(comm):
    return sum(comm.stats()["calls"].values())


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@on_ranks(2, timeout=TIMEOUT)
def test_no_call_is_dropped_merged_or_moved(ctx, backend):
    a, b = whole_numbers(ctx, (16, 8), 1), whole_numbers(ctx, (7,), 2)
    expected = [
        (4 * reduce(a).sum(0), torch.full((4096, 8), 2.0)),
        (reduce(a)[:3], reduce(b) + 1),
    ][ctx.rank]
    for attempt in ("first", "from the cache"):
        torch._dynamo.reset()
        counters.clear()
        mine = b[ctx.rank].to(ctx.device, copy=True)
        before = calls_made(ctx.comm)
        compiled = torch.compile(tangle, fullgraph=True, backend=backend)
        results = compiled(a[ctx.rank].to(ctx.device), mine, ctx.rank)
        torch.testing.assert_close([r.cpu() for r in results], list(expected), rtol=0, atol=0)
        assert_same_bits(mine, reduce(b), attempt)
        assert calls_made(ctx.comm) - before == 6
    assert backend != "inductor" or counters["inductor"]["fxgraph_cache_hit"] == 1


def scale_by_constants(x):
    count = torch.tensor(3.0, device=x.device)
    allreduce_(count)
    return x * count * allreduce(torch.tensor([5.0], device=x.device))


@on_ranks(2, timeout=TIMEOUT)
def test_tracing_a_constant_sends_nothing(ctx):
    torch._dynamo.reset()
    function = torch.compile(scale_by_constants, fullgraph=True) if ctx.rank else scale_by_constants
    before = calls_made(ctx.comm)
    assert function(torch.ones(2, device=ctx.device)).tolist() == [60, 60]
    assert calls_made(ctx.comm) - before == 2


def twice(x):
    y = allreduce(x, group_name="compiled")
    allreduce_(y, op="max", group_name="compiled")
    return y


# The CPU has one route, and each further rank compiles for seconds.
@on_ranks(*(WORLD_SIZES[:2] if placement(1) == "cpu" else WORLD_SIZES), timeout=TIMEOUT)
def test_dynamic_shapes_each_take_their_own_route(ctx):
    torch._dynamo.reset()
    compiled = torch.compile(twice, fullgraph=True, dynamic=True)
    with mylib.init(device=ctx.device, name="compiled", max_bytes=64 * KIB) as comm:
        for rows in (300, 5, 64):
            xs = inputs(ctx, (rows, 256), seed=rows)
            with torch._dynamo.config.patch(error_on_recompile=True):
                result = compiled(xs[ctx.rank].to(ctx.device))
            if rows == 300:
                assert_within_rounding(result, xs)
            else:
                assert_same_bits(result, reduce(xs))
        on_nccl = 2 if ctx.device.type == "cuda" else 0
        assert comm.stats()["calls"] == {"custom": 6 - on_nccl, "nccl": on_nccl}


def layers(x, weight):
    def layer(h):
        return allreduce(h @ weight).sin()

    y = checkpoint(layer, x, use_reentrant=False) + allreduce(x, op="avg")
    allreduce_(y, weight[0].detach() * 0)
    return y.square().sum()


@on_ranks(2, timeout=TIMEOUT)
def test_gradients_with_checkpointing(ctx):
    torch._dynamo.reset()
    xs, weights = (whole_numbers(ctx, (6, 6), seed) for seed in (1, 2))
    for leaf in xs + weights:
        leaf.requires_grad_()
    hidden = sum(x @ w for x, w in zip(xs, weights, strict=True)).sin() + sum(xs) / 2
    # Each of the two ranks has a loss of its own.
    (2 * (2 * hidden).square().sum()).backward()

    x, weight = (t[ctx.rank].detach().to(ctx.device).requires_grad_() for t in (xs, weights))
    torch.compile(layers, fullgraph=True)(x, weight).backward()
    torch.testing.assert_close(x.grad.cpu(), xs[ctx.rank].grad, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(weight.grad.cpu(), weights[ctx.rank].grad, rtol=1e-4, atol=1e-3)


@on_ranks(2, timeout=TIMEOUT)
def test_a_bad_argument_is_still_a_value_error(ctx):
    torch._dynamo.reset()
    x = torch.ones(4, device=ctx.device)
    with pytest.raises(ValueError, match="op 'product'"):
        torch.compile(lambda x: allreduce(x, op="product"), fullgraph=True)(x)
    assert (allreduce(x) == 2).all()


@needs_gpu
@on_ranks(2, timeout=TIMEOUT)
def test_reduce_overhead(ctx):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: allreduce(x * 2) * 2, fullgraph=True, mode="reduce-overhead")
    before = calls_made(ctx.comm)
    for turn in range(8):
        xs = inputs(ctx, (4, 512), seed=turn)
        assert_same_bits(compiled(xs[ctx.rank].cuda()), reduce(xs) * 4)
    assert calls_made(ctx.comm) - before < 8, "the later calls should have been replays"


@on_ranks(1, timeout=TIMEOUT)
def test_the_registrations_pass_opcheck(ctx):
    x = torch.randn(3, 4, device=ctx.device)
    bias = torch.randn(4, device=ctx.device, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(allreduce.default, (x.t().contiguous().t(), bias), test_utils=checks)
    torch.library.opcheck(allreduce_.default, (x, bias.detach()), {"op": "avg"}, test_utils=checks)
    assert allreduce(x.to("meta")).shape == x.shape
