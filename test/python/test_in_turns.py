"""The schedule for PCIe, which a tuning can ask for on any peer memory."""

import itertools

import pytest
import torch

import mylib
import reference_codec
from every_call import connect
from mylib import _tuning
from mylib.testing import on_ranks
from reference import (
    DTYPES,
    FLOATS,
    MIB,
    allreduce,
    assert_same_bits,
    check_call,
    inputs,
    lag,
    needs_gpu,
    ops_for,
    random,
    reduce,
)
from test_graphs import capture
from test_layouts import check_layouts

pytestmark = needs_gpu


@on_ranks(3, 4, 8, timeout=300)
def test_it_gives_the_same_bits(ctx):
    with connect(ctx, "in_turns") as comm:
        name = {"group_name": comm.name}
        for dtype, shape in itertools.product(DTYPES, [(0,), (1,), (3, 257), (70, 4001)]):
            xs = inputs(ctx, shape, dtype)
            assert comm.explain(xs[0].cuda()).kernel == "push_in_turns"
            check_call(ctx, xs, **name)
            check_call(ctx, xs, random(shape[-1:], dtype, 77), op=ops_for(dtype)[-1], **name)
        for codec, dtype in zip(reference_codec.CODECS, itertools.cycle(FLOATS[:3])):
            xs = inputs(ctx, (33, 4001), dtype)
            assert "one peer at a time" in comm.explain(xs[0].cuda(), codec=codec).reason
            reference_codec.check_call(ctx, xs, codec, op="avg", variants=[name])
        layouts = ["reversed", "offset", "dense"]
        check_layouts(ctx, (3, 50, 101), torch.float16, layouts, "stepped", **name)


@pytest.mark.parametrize("blocks", [1, 5, 64])
@on_ranks(3)
def test_whole_chunks_with_any_number_of_blocks(ctx, blocks):
    tuning = _tuning.Tuning("cuda", "", [_tuning.Range(2**62, "push_in_turns", blocks)])
    with mylib.init(name="turns", tuning=tuning, max_bytes=64 * MIB):
        check_call(ctx, inputs(ctx, (4 * MIB + 17,), torch.int32), group_name="turns")


@on_ranks(4)
def test_replays_among_pulls_with_a_slow_rank(ctx):
    x = torch.empty(200_000, device="cuda")
    with connect(ctx, "in_turns") as comm:
        ways = ["auto", "one_shot", "auto", "auto"]
        graph, results = capture(
            lambda: [allreduce(x, algorithm=way, group_name=comm.name) for way in ways]
        )
        for turn in range(8):
            xs = inputs(ctx, x.shape, seed=turn)
            x.copy_(xs[ctx.rank])
            lag(ctx, turn, 0.002)
            graph.replay()
            x.fill_(torch.nan)
            for result in results:
                assert_same_bits(result, reduce(xs))
