"""Gradients, as torch.distributed defines them: each rank's output is its own."""

import pytest
import torch
from torch.autograd import forward_ad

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
