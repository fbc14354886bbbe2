"""What the engines' plug-ins share. These tests need no engine."""

import contextlib
import dataclasses
import logging
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from _mylib_engines import opening
from _mylib_engines.carrier import Request
from _mylib_engines.settings import Settings
from engine_ranks import init_that_fails
from groups import until
from mylib.testing import on_ranks
from reference import allreduce, assert_same_bits, calls_of, inputs, random, reduce

DEFAULTS = Settings(codec="none", codec_min_bytes=0, max_bytes=None, fuse=True)


@contextlib.contextmanager
def opened(ctx, deterministic=False, **settings):
    """Yields the carrier or None, and the log."""
    given, log = dataclasses.replace(DEFAULTS, **settings), mock.Mock(logging.Logger)
    request = Request(given, torch.bfloat16, deterministic, timedelta(seconds=60), normalizes=True)
    group = dist.new_group(backend="gloo")
    carrier = opening.open_carrier(group, ctx.device, "engine", request, log)
    with contextlib.closing(carrier) if carrier else contextlib.nullcontext():
        yield carrier, log


@on_ranks(3)
def test_a_sums_route_and_codec_follow_its_size_and_dtype(ctx):
    with opened(ctx, max_bytes=100, codec="int8", codec_min_bytes=400) as (carrier, log):
        routes = [carrier.codec_for_sum(count, torch.bfloat16) for count in (50, 51, 199, 200)]
        assert routes == ["none", None, None, "int8"]
        assert [carrier.codec_for_sum(n, torch.float32) for n in (25, 200)] == ["none", None]
        assert [carrier.codec_for_sum(1, torch.int8) for _ in range(2)] == [None, None]
        log.warning.assert_called_once()
        assert carrier.shares("sums")[0][0] == "sums of up to 100 bytes"
    with opened(ctx, deterministic=True, max_bytes=0) as (carrier, _):
        assert carrier.codec_for_sum(2**30, torch.float32) == "none"


@on_ranks(3)
def test_a_norm_is_the_same_whoever_sums(ctx):
    xs = inputs(ctx, (5, 64), torch.float32)
    residual, weight = random((5, 64)).float(), random((64,), seed=3).float()
    total = reduce(xs) + residual
    for max_bytes, their_calls in [(None, 0), (64, 1)]:
        their_sum = mock.Mock(return_value=reduce(xs).to(ctx.device))
        with opened(ctx, max_bytes=max_bytes) as (carrier, _):
            operands = (each.to(ctx.device) for each in (xs[ctx.rank], residual, weight))
            fused = torch.ops.mylib.car_allreduce_rmsnorm
            normed, new_residual = carrier.normalize(fused, *operands, 1e-5, their_sum=their_sum)
            assert their_sum.call_count == their_calls
            assert (calls_of(carrier.car) == 0) == (their_calls == 1)
        assert_same_bits(new_residual, total)
        torch.testing.assert_close(normed.cpu(), functional.rms_norm(total, [64], weight, 1e-5))


@on_ranks(3)
def test_more_than_two_ranks_on_a_gpu_meet_before_each_call(ctx):
    xs = inputs(ctx, (100,), torch.int32)
    for gpus, calls in [("aaa", 2), ("aab", 1)]:
        with (
            mock.patch.object(opening, "_gpu_of", return_value=gpus[ctx.rank]),
            opened(ctx) as (carrier, _),
        ):
            assert_same_bits(carrier.call(allreduce, xs[ctx.rank].to(ctx.device)), reduce(xs))
            assert calls_of(carrier.car) == calls


@on_ranks(3)
def test_all_ranks_get_a_carrier_or_none_does(ctx):
    init = init_that_fails(ctx.rank == 2, "no memory is left")
    with mock.patch("mylib.init", init), opened(ctx) as (carrier, log):
        assert carrier is None
        assert "no memory is left" in log.warning.call_args.args
    with opened(ctx, max_bytes=0) as (carrier, log):
        assert carrier is None
        assert "the size limit is 0" in log.info.call_args.args
    with (
        pytest.raises(ValueError, match="differ in their settings"),
        opened(ctx, fuse=ctx.rank > 0),
    ):
        pass
    # None of these has kept the name.
    with opened(ctx) as (carrier, _):
        assert carrier.car.name == "engine"


@on_ranks(3)
def test_a_carrier_sleeps_whole_and_then_logs_a_failure(ctx):
    x = torch.ones(4, 64, device=ctx.device)
    with opened(ctx, max_bytes=64) as (carrier, log):

        def normalize():
            fused = torch.ops.mylib.car_allreduce_rmsnorm
            return carrier.normalize(fused, x, None, x[0], 0.0, their_sum=torch.clone)[0]

        carrier.suspend()
        for call in (carrier.end_step, normalize):
            with pytest.raises(RuntimeError, match="suspended"):
                call()
        carrier.resume()
        carrier.end_step()
        assert torch.equal(normalize(), x)
        with contextlib.suppress(RuntimeError):
            carrier.call(allreduce, x[: 1 + ctx.rank])
        until(lambda: log.error.called)
        assert "disagree" in str(log.error.call_args.args[1])
