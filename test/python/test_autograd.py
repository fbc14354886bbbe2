"""Gradients, as torch.distributed defines them: each rank's output is its own."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mylib.testing import on_ranks
from reference import allreduce, allreduce_, assert_same_bits, inputs, random, reduce


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("op", ["sum", "avg"])
@on_ranks(3)
def test_the_backward_is_the_same_allreduce(ctx, op, in_place):
    xs, grads = inputs(ctx, (5, 7), seed=1), inputs(ctx, (5, 7), seed=2)
    for bias_shape in [(7,), (5, 7)]:
        x = xs[ctx.rank].to(ctx.device, copy=True).requires_grad_()
        bias = random(bias_shape, seed=77).to(ctx.device).requires_grad_()
        if in_place:
            y = x.clone()
            allreduce_(y, bias, op=op)
        else:
            y = allreduce(x, bias, op=op)
        y.backward(grads[ctx.rank].to(ctx.device))
        assert_same_bits(y, reduce(xs, op, bias.cpu()))
        assert_same_bits(x.grad, reduce(grads, op))
        torch.testing.assert_close(bias.grad.cpu(), grads[ctx.rank].sum_to_size(bias_shape))


@on_ranks(2)
def test_second_derivatives(ctx):
    x = torch.tensor([1.0 + ctx.rank], device=ctx.device, requires_grad=True)
    (first,) = torch.autograd.grad(allreduce(x) ** 3, x, create_graph=True)
    (second,) = torch.autograd.grad(first, x)
    assert (first.item(), second.item()) == (2 * 3 * 3**2, 2 * 2 * 6 * 3)


@on_ranks(2)
def test_gradients_that_do_not_exist_raise(ctx):
    x = torch.ones(3, device=ctx.device, requires_grad=True)
    y = allreduce(x, op="max")
    with pytest.raises(RuntimeError, match="no gradient for op='max'"):
        y.sum().backward()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            allreduce(dual)
    with pytest.raises(RuntimeError, match="leaf"):
        allreduce_(x)


@on_ranks(2)
def test_in_place_bumps_the_version_in_every_mode(ctx):
    x = torch.ones(3, device=ctx.device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        before = x._version
        with mode():
            allreduce_(x)
        assert x._version == before + 1
    assert (x == 8).all()

    saved = torch.ones(3, device=ctx.device, requires_grad=True) * x
    allreduce_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@on_ranks(2)
def test_a_tensor_that_is_passed_by_keyword_gets_its_gradient(ctx):
    x = torch.ones(3, device=ctx.device)
    bias = torch.ones(3, device=ctx.device, requires_grad=True)
    allreduce(x, bias=bias).sum().backward()
    assert bias.grad.tolist() == [1, 1, 1]
    allreduce_(input=x)
    assert (x.tolist(), x._version) == ([2, 2, 2], 1)


@on_ranks(2)
def test_modes_and_the_profiler_see_a_call_that_records_no_gradient(ctx):
    x = torch.ones(3, device=ctx.device)
    scale = torch.tensor(3.0, device=ctx.device, requires_grad=True)
    seen = []

    class Scaling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * scale

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Scaling():
        y = allreduce(x)
    y.sum().backward()
    assert scale.grad.item() == 6

    with Watching():
        allreduce(x)
    assert seen == [allreduce.default]

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        allreduce(x)
    assert [event.name for event in profile.events()].count("mylib::car_allreduce") == 1


@on_ranks(2)
def test_gradients_are_recorded_again_after_a_refused_call(ctx):
    x = torch.ones(3, device=ctx.device)
    for call in (allreduce, allreduce_):
        with pytest.raises(ValueError, match="op"):
            call(x, op="product")
    assert x._version == 0
    assert (x.requires_grad_() * 2).requires_grad


@on_ranks(2)
def test_torchscript_takes_the_operator(ctx):
    source = "def twice(x):\n    return torch.ops.mylib.car_allreduce(x) * 2\n"
    twice = torch.jit.CompilationUnit(source).twice
    assert twice(torch.ones(3, device=ctx.device)).tolist() == [4, 4, 4]


@on_ranks(2)
def test_dynamo_compiles_nothing_of_a_call_in_a_function_that_it_skips(ctx):
    @torch.compiler.disable(recursive=False)
    def skipped(x):
        allreduce_(x)
        return allreduce(x)

    compiled = torch.compile(lambda x: skipped(x), backend="eager")
    assert compiled(torch.ones(1, device=ctx.device)).item() == 4
    frames = [
        torch._dynamo.eval_frame._debug_get_cache_entry_list(type(op).__call__.__code__)
        for op in (allreduce, allreduce_)
    ]
    assert frames == [[], []]
