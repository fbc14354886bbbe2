"""Sequences of calls that mix operators, shapes, strides, dtypes, codecs and groups."""

import functools
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import mylib
import reference_codec
from mylib._soak import cases, rounds
from mylib.testing import Ranks, on_ranks
from reference import (
    ALGORITHMS,
    DTYPES,
    FLOATS,
    allreduce,
    allreduce_,
    assert_same_bits,
    lag,
    ops_for,
    random,
    reduce,
)
from reference_tables import FORMATS, make_bags, make_table, ops, pooled, seeded, shard_of
from test_layouts import LAYOUTS, stored_as

# The world comes last, so that its communicator is made after the subgroups'.
GROUPS = [(0, 1), (2, 3), (1, 2, 3), (0, 1, 2, 3)]


@functools.cache
def process_groups():
    return {members: dist.new_group(members) for members in GROUPS}


# Each of these queues a call, and returns its results with the right ones.


def a_sum(comm, store, seed, shape, dtype, op, codec, algorithm, has_bias, in_place):
    xs = [random(shape, dtype, 9 * seed + rank) for rank in range(comm.world_size)]
    bias = random(shape[-1:], dtype, seed + 1) if has_bias else None
    coded = codec != "none"
    expected = reference_codec.reduce(xs, codec, op, bias) if coded else reduce(xs, op, bias)
    x, bias = store(xs[comm.rank]), None if bias is None else store(bias)
    options = {"op": op, "codec": codec, "algorithm": algorithm, "group_name": comm.name}
    if in_place:
        allreduce_(x, bias, **options)
        return [(x, expected)]
    result = allreduce(x, bias, **options)
    x.fill_(-1)
    return [(result, expected)]


def a_lookup(comm, store, seed, rows, width, format, count):
    table, values, options = make_table(rows, width, format, seed)
    shard, begin = shard_of(comm, table)
    indices = torch.randint(rows, (count,), **seeded(seed))
    options["group_name"] = comm.name
    result = ops.car_embedding(store(shard), store(indices), begin, rows, **options)
    # The reference rounds twice where it dequantizes.
    return [(result, values[indices], 0 if format == "dense" else 1e-5)]


def some_bags(comm, store, seed, rows, width, format, count):
    table, values, options = make_table(rows, width, format, seed)
    shard, begin = shard_of(comm, table)
    bags = make_bags(count, rows, seed)
    options |= {"include_last_offset": True, "group_name": comm.name}
    result = ops.car_embedding_bag(store(shard), *map(store, bags), begin, rows, **options)
    return [(result, pooled(values, *bags), 1e-4)]


def a_sparse_sum(comm, store, seed, rows, width, count):
    ranks = range(comm.world_size)
    indices = [torch.randint(rows, (count * r,), **seeded(seed + r)) for r in ranks]
    values = [random((count * r, width), torch.int64, seed + r) for r in ranks]
    own = store(indices[comm.rank]), store(values[comm.rank])
    touched = torch.cat(indices).unique()
    sums = values[0].new_zeros(rows, width).index_add_(0, torch.cat(indices), torch.cat(values))
    results = ops.car_sparse_allreduce(*own, rows, group_name=comm.name)
    return list(zip(results, [touched, sums[touched]], strict=True))


def a_refusal(comm, store, seed):
    with pytest.raises(ValueError, match="op"):
        allreduce(store(torch.ones(1)), op="product", group_name=comm.name)
    return []


@st.composite
def sums(draw):
    dtype = draw(st.sampled_from(DTYPES))
    op = draw(st.sampled_from(ops_for(dtype)))
    codecs = reference_codec.CODECS if dtype in FLOATS and op in ("sum", "avg") else []
    shapes = st.lists(st.integers(0, 17), max_size=3) | st.tuples(st.integers(1, 90), st.just(1031))
    return (
        *(a_sum, tuple(draw(shapes)), dtype, op),
        draw(st.sampled_from(["none", *codecs])),
        draw(st.sampled_from(ALGORITHMS)),
        *draw(st.tuples(st.booleans(), st.booleans())),
    )


ROWS, WIDTHS = st.integers(1, 50), st.integers(1, 40).map(lambda n: 4 * n)
LOOKUPS = st.tuples(
    st.sampled_from([a_lookup, some_bags]),
    ROWS,
    WIDTHS,
    st.sampled_from(FORMATS),
    st.integers(1, 70),
)
OTHERS = st.tuples(st.just(a_sparse_sum), ROWS, WIDTHS, st.integers(0, 70)) | st.just((a_refusal,))
STEPS = st.tuples(
    st.sampled_from(GROUPS),
    st.sampled_from([sums(), sums(), sums(), LOOKUPS, OTHERS]).flatmap(lambda calls: calls),
    st.lists(st.sampled_from(LAYOUTS), min_size=4, max_size=4),
    st.integers(0, 9),
)


def follow(ctx, sequences):
    comms = {
        members: mylib.init(group, device=ctx.device, timeout=60)
        for members, group in process_groups().items()
        if ctx.rank in members
    }
    for steps in sequences:
        queued = []
        for seed, (members, (function, *arguments), layouts, slow_rank) in enumerate(steps):
            if ctx.rank in members:
                lag(ctx, slow_rank, 0.001)
                store = functools.partial(stored_as, layouts[ctx.rank], device=ctx.device)
                queued += function(comms[members], store, seed, *arguments)
        for result, expected, *tolerance in queued:
            if any(tolerance):
                torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=tolerance[0])
            else:
                assert_same_bits(result, expected)
        for comm in comms.values():
            comm.check()


@pytest.fixture(scope="module")
def four_ranks():
    with Ranks(4) as ranks:
        yield ranks


# An example holds several sequences, since making its communicators takes longer than one.
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(STEPS, min_size=8, max_size=16), min_size=4, max_size=6))
def test_any_sequence_of_calls(four_ranks, sequences):
    four_ranks.run(follow, sequences)


@pytest.mark.parametrize("launcher", ["itself", "torchrun"])
def test_the_soak_command(launcher):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, *(torchrun if launcher == "torchrun" else []), "-m", "mylib", "soak"]
    # An MPS daemon of this process may have the GPU.
    shared = mylib.testing.placement(2) == "mps"
    done = subprocess.run(
        [*command, "--calls", "2000", "--seed", "1"],
        env=os.environ | ({"MYLIB_TEST_PLACEMENT": "time-sliced"} if shared else {}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"(\d+) calls on 2 ranks \(", done.stdout)[1]) >= 2000
    assert "Every result was right" in done.stdout


@on_ranks(2)
def test_the_soak_shows_its_progress_from_rank_0(ctx, tmp_path):
    screen = tmp_path / f"screen {ctx.rank}"
    rounds.soak(ctx, 400, 0, terminal=str(screen))
    assert "/400" in screen.read_text() if ctx.rank == 0 else not screen.exists()


@on_ranks(2)
def test_the_soak_finds_one_wrong_bit(ctx):
    right = cases._reduced

    def with_a_wrong_bit(*arguments):
        expected = right(*arguments).clone()
        expected.view(-1).view(torch.uint8)[-expected.itemsize] ^= 1
        return expected

    with (
        mock.patch.object(cases, "_reduced", with_a_wrong_bit),
        pytest.raises(
            AssertionError, match=r"wrong result in call \d+ of seed 3: .*(allreduce|linear)"
        ),
    ):
        rounds.soak(ctx, 1000, 3)
