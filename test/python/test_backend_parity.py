"""The "car" backend accepts what gloo or NCCL accepts, and refuses what both refuse.

Every rank draws the same random calls. Each call has a result in plain torch, or is one that both
refuse. Gloo checks that verdict: whatever it accepts must have a result, and the same one.
"""

import dataclasses
import functools
import os
import random
from collections.abc import Callable
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from groups import group_of
from mylib.testing import on_ranks

CALLS = 600
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.float8_e4m3fn, torch.int16]
SHAPES = [(), (0,), (1,), (6,), (2, 3), (3, 0), (3, 2, 2)]
COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@dataclasses.dataclass
class Case:
    """`call` takes `arguments` after they are placed. The first of them is the output."""

    call: Callable
    arguments: list
    expected: object
    """None if the call must be refused, and `...` where this rank's output has no meaning."""
    suits_gloo: bool = True
    """Gloo hangs on some uneven calls, aborts on some bad ones, and once cut rows in half."""


class Draw:
    def __init__(self, ctx, seed):
        self.rank, self.size, self.choose = ctx.rank, ctx.world_size, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.shape = self.choose.choice(DTYPES), self.choose.choice(SHAPES)
        self.op = self.choose.choice(["SUM"] * 3 + list(COMBINE))
        self.root, self.is_bad = self.choose.randrange(self.size), self.choose.random() < 0.2

    def values(self, *shape):
        """So small that every dtype holds their reductions exactly."""
        top = 2 if self.dtype in (torch.bool, torch.float8_e4m3fn) else 4
        values = torch.randint(top, shape, generator=self.generator)
        return (values * (1 - 2j) if self.dtype.is_complex else values).to(self.dtype)

    def each(self, *shape):
        return [self.values(*shape) for _ in range(self.size)]

    def reduce_op(self):
        if self.op == "PREMUL_SUM":
            return dist._make_nccl_premul_sum(2.0)
        return getattr(ReduceOp, self.op)

    def reduced(self, xs):
        is_whole = self.dtype in (*INTEGERS, torch.bool)
        if (
            self.dtype == torch.int16
            or (self.op.startswith("B") and not is_whole)
            or (self.op == "PREMUL_SUM" and is_whole)
            or (self.op == "AVG" and self.dtype == torch.bool)
            or (self.op in ("PRODUCT", "MAX", "MIN") and self.dtype.is_complex)
        ):
            return None
        wide = [x.float() if self.dtype == torch.float8_e4m3fn else x for x in xs]
        total = functools.reduce(COMBINE[self.op], wide)
        if self.op == "AVG":
            total = total // self.size if is_whole else total / self.size
        return (total * 2 if self.op == "PREMUL_SUM" else total).to(self.dtype)

    def unless_bad(self, expected):
        return None if self.is_bad else expected

    def rows(self):
        return [self.choose.randrange(3) for _ in range(self.size)]


def all_reduce(draw):
    xs = draw.each(*draw.shape)
    call = functools.partial(dist.all_reduce, op=draw.reduce_op())
    return Case(call, [xs[draw.rank]], draw.reduced(xs))


def all_reduce_coalesced(draw):
    pairs = [draw.each(*draw.shape), draw.each(5)]
    totals = [draw.reduced(xs) for xs in pairs]
    call = functools.partial(dist.all_reduce_coalesced, op=draw.reduce_op())
    return Case(call, [[xs[draw.rank] for xs in pairs]], None if totals[0] is None else totals)


def reduce(draw):
    xs, root = draw.each(*draw.shape), draw.size if draw.is_bad else draw.root
    total = draw.unless_bad(draw.reduced(xs))
    call = functools.partial(dist.reduce, group_dst=root, op=draw.reduce_op())
    return Case(call, [xs[draw.rank]], total if total is None or draw.rank == root else ...)


def broadcast(draw):
    xs = draw.each(*draw.shape)
    call = functools.partial(dist.broadcast, group_src=draw.size if draw.is_bad else draw.root)
    return Case(call, [xs[draw.rank]], draw.unless_bad(xs[draw.root]))


def all_gather(draw):
    is_even = draw.choose.random() < 0.7
    xs = draw.each(*draw.shape) if is_even else [draw.values(rows, 2) for rows in draw.rows()]
    outputs = [draw.values(*x.shape) for x in xs + xs[: draw.is_bad]]
    return Case(dist.all_gather, [outputs, xs[draw.rank]], draw.unless_bad(xs), is_even)


def all_gather_into_tensor(draw):
    xs = draw.each(*draw.shape)
    joined = torch.cat(xs) if draw.shape and draw.choose.random() < 0.7 else torch.stack(xs)
    output = draw.values(joined.numel() + 1) if draw.is_bad else draw.values(*joined.shape)
    return Case(dist.all_gather_into_tensor, [output, xs[draw.rank]], draw.unless_bad(joined))


def gather(draw):
    xs, is_root = draw.each(*draw.shape), draw.rank == draw.root
    outputs = draw.each(*draw.shape)

    def call(outputs, x, **how):
        return dist.gather(x, outputs or None, group_dst=draw.root, **how)

    return Case(call, [outputs if is_root else [], xs[draw.rank]], xs if is_root else ...)


def scatter(draw):
    xs = draw.each(*draw.shape)

    def call(output, inputs, **how):
        return dist.scatter(output, inputs or None, group_src=draw.root, **how)

    inputs = xs if draw.rank == draw.root else []
    return Case(call, [draw.values(*draw.shape), inputs], xs[draw.rank])


def reduce_scatter(draw):
    is_even = draw.choose.random() < 0.7
    shapes = [draw.shape] * draw.size if is_even else [(rows, 2) for rows in draw.rows()]
    by_receiver = [draw.each(*shape) for shape in shapes]
    inputs = [xs[draw.rank] for xs in by_receiver + by_receiver[: draw.is_bad]]
    output = draw.each(*draw.shape)[0] if is_even else torch.empty_like(inputs[draw.rank])
    call = functools.partial(dist.reduce_scatter, op=draw.reduce_op())
    expected = draw.unless_bad(draw.reduced(by_receiver[draw.rank]))
    return Case(call, [output, inputs], expected, is_even)


def reduce_scatter_tensor(draw):
    shape = draw.shape or (1,)
    xs = draw.each(draw.size * shape[0], *shape[1:])
    total = draw.unless_bad(draw.reduced(xs))
    output = draw.values(xs[0].numel() + 1) if draw.is_bad else draw.values(*shape)
    call = functools.partial(dist.reduce_scatter_tensor, op=draw.reduce_op())
    expected = None if total is None else total.tensor_split(draw.size)[draw.rank]
    return Case(call, [output, xs[draw.rank]], expected, not draw.is_bad)


def all_to_all(draw):
    is_even = draw.choose.random() < 0.5
    sent = [
        draw.each(*draw.shape) if is_even else [draw.values(rows, 2) for rows in draw.rows()]
        for _ in range(draw.size)
    ]
    received = [parts[draw.rank] for parts in sent]
    outputs = [torch.empty_like(x) for x in received + received[: draw.is_bad]]
    return Case(dist.all_to_all, [outputs, sent[draw.rank]], draw.unless_bad(received), is_even)


def all_to_all_single(draw):
    xs = draw.each(*draw.shape)
    expected = None
    if 0 in draw.shape:
        expected = xs[0]
    elif draw.shape and draw.shape[0] % draw.size == 0:
        expected = torch.cat([x.tensor_split(draw.size)[draw.rank] for x in xs])
    arguments = [draw.values(*draw.shape), xs[draw.rank]]
    return Case(dist.all_to_all_single, arguments, expected, expected is not None)


def all_to_all_single_with_splits(draw):
    rows = [draw.rows() for _ in range(draw.size)]
    xs = [draw.values(sum(sent), *draw.shape) for sent in rows]
    received = [x.split(sent)[draw.rank] for x, sent in zip(xs, rows, strict=True)]
    call = functools.partial(
        dist.all_to_all_single,
        output_split_sizes=[len(part) + draw.is_bad for part in received],
        input_split_sizes=rows[draw.rank],
    )
    whole = torch.cat(received)
    return Case(call, [torch.empty_like(whole), xs[draw.rank]], draw.unless_bad(whole))


FUNCTIONS = [
    *(all_reduce, all_reduce_coalesced, reduce, broadcast, all_gather, all_gather_into_tensor),
    *(gather, scatter, reduce_scatter, reduce_scatter_tensor, all_to_all, all_to_all_single),
    all_to_all_single_with_splits,
]


def placed(argument, device, layout="contiguous"):
    if isinstance(argument, list):
        return [placed(item, device, layout) for item in argument]
    shape = argument.shape
    if layout == "transposed":
        room = argument.new_empty(shape[::-1], device=device).permute(
            tuple(range(len(shape)))[::-1]
        )
    elif layout == "strided":
        room = argument.new_empty((*shape, 2), device=device)[..., 1]
    else:
        room = argument.new_empty(shape, device=device)
    return room.copy_(argument)


def outcome(case, group, device, layout="contiguous", async_op=False):
    """The output, or the error."""
    arguments = placed(case.arguments, device, layout)
    try:
        if (work := case.call(*arguments, group=group, async_op=async_op)) is not None:
            work.wait()
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        return error
    return placed(arguments[0], "cpu")


def comparable(output):
    if isinstance(output, list):
        return [comparable(item) for item in output]
    return output.float() if output.dtype == torch.float8_e4m3fn else output


def check(found, expected, label):
    if expected is None:
        assert isinstance(found, Exception), f"{label} was accepted"
        return
    assert not isinstance(found, Exception), f"{label} was refused: {found!r}"
    if expected is not ...:
        torch.testing.assert_close(
            comparable(found), comparable(expected), msg=lambda why: f"{label}: {why}"
        )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2, 3)
def test_random_calls(ctx, hosts):
    """On two hosts, every CPU call takes the fallback."""
    host = {"MYLIB_HOST_ID": f"host-{ctx.rank % hosts}"} if ctx.device.type == "cpu" else {}
    accepted, faults = set(), []
    with mock.patch.dict(os.environ, host), group_of("car") as ours, group_of("gloo") as gloo:
        for seed in range(hosts * CALLS, (hosts + 1) * CALLS):
            draw = Draw(ctx, seed)
            function = draw.choose.choice(FUNCTIONS)
            layout = draw.choose.choice(["contiguous", "strided", "transposed"])
            async_op = draw.choose.random() < 0.5
            case = function(draw)
            label = f"{function.__name__}, seed {seed}: {draw.op} {draw.dtype} {draw.shape}"
            try:
                check(outcome(case, ours, ctx.device, layout, async_op), case.expected, label)
            except AssertionError as fault:
                faults.append(str(fault))
            if case.suits_gloo:
                theirs = outcome(case, gloo, "cpu")
                if not isinstance(theirs, Exception):
                    check(theirs, case.expected, f"gloo's {label}")
                    accepted.add(function)
    assert not faults, "\n".join(faults)
    assert accepted >= set(FUNCTIONS) - {all_to_all}  # Older gloo has none.
