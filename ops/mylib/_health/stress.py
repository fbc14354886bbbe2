"""Patterns that would show a missing fence on a real link.

Inputs change with every call, so data that is read too early or too late gives a wrong result. Half
the calls have their input written just before and spoilt just after. The others follow each other
with nothing between. Meanwhile ranks pause at random, and on a GPU other traffic fills the caches.
"""

import argparse
import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import mylib
from mylib import _timing, _torch_private, _tune, _tuning
from mylib._health.report import Report
from mylib._native import public
from mylib._timing import KIB, MIB
from mylib.testing import Context

_SIZES = [2 * KIB, 96 * KIB, 512 * KIB, 4 * MIB]
# Exact in any dtype, and more of them than there are sets of slots.
_FACTORS = [1, -1, 2, -2, 0.5]
_ROW = 128
_TURNS_BETWEEN_LOOKS = 8
_TRAFFIC_BYTES = 64 * MIB


@dataclasses.dataclass(frozen=True)
class _Pattern:
    kind: str
    comm: mylib.Communicator
    call: Callable[..., Tensor]
    x: Tensor
    expected: Tensor
    lent: Tensor | None = None


def check_under_stress(context: Context, options: argparse.Namespace) -> Report:
    report, calls = Report(), dict[str, int]()
    with contextlib.ExitStack() as stack, torch.inference_mode():
        patterns = list(_patterns(context, stack))
        if not any(pattern.kind in _tuning.KERNELS for pattern in patterns):
            report.warn(
                "this group takes none of the custom allreduce kernels, so none was stressed",
                "They serve 2 to 8 GPUs of one host. Run this on such a group too.",
            )
        for pattern in patterns:
            made, wrong = _run(context, pattern, options.seconds / 2 / len(patterns))
            calls[pattern.kind] = calls.get(pattern.kind, 0) + made
            report.note("Calls under stress", pattern.kind, calls[pattern.kind])
            if wrong:
                inputs = "ordinary inputs" if pattern.lent is None else "inputs of empty()"
                report.problem(
                    f"{pattern.kind} gave {wrong} wrong elements on rank {context.rank}, in {made} "
                    f"calls on {inputs} of {_timing.size_name(pattern.x.nbytes)}",
                    "Pass transport='nccl' to mylib.init here, and attach this report to a bug.",
                )
    return report


def _patterns(context: Context, stack: contextlib.ExitStack) -> Iterator[_Pattern]:
    for kernel in _tuning.KERNELS:
        comm = stack.enter_context(_tune.connect(context, kernel))
        lent = comm.empty(len(_FACTORS) * max(_SIZES) // 2, torch.bfloat16)
        for x, total in (_timing.make_input(context, size) for size in _SIZES):
            if comm.explain(x).kernel == kernel:
                yield _Pattern(kernel, comm, public.car_allreduce, x, total)
                yield _Pattern(kernel, comm, public.car_allreduce, x, total, lent)
    comm = context.comm
    coded = functools.partial(public.car_allreduce, codec="bf16")
    gather = functools.partial(public.car_allgather, world_size=context.world_size)
    for size in (min(_SIZES), max(_SIZES)):
        x, total = _timing.make_input(context, size, torch.float32)
        yield _Pattern("allreduce with a codec", comm, coded, x, total)
        others = (dataclasses.replace(context, rank=rank) for rank in range(context.world_size))
        whole = torch.cat([_timing.make_input(other, size, x.dtype)[0] for other in others])
        yield _Pattern("allgather", comm, gather, x, whole)
        table = whole.view(-1, _ROW)
        indices = torch.arange(0, len(table), context.world_size, device=x.device)
        lookup = functools.partial(_look_up, context, indices)
        yield _Pattern("embedding", comm, lookup, x, table[indices])


def _look_up(context: Context, indices: Tensor, x: Tensor, group_name: str) -> Tensor:
    shard = x.view(-1, _ROW)
    first, rows = context.rank * len(shard), context.world_size * len(shard)
    return public.car_embedding(shard, indices, first, rows, group_name=group_name)


def _run(context: Context, pattern: _Pattern, seconds: float) -> tuple[int, int]:
    """Returns the number of calls, and of wrong elements."""
    x, count = pattern.x, len(_FACTORS) * len(pattern.x)
    inputs = (x.new_empty(count) if pattern.lent is None else pattern.lent[:count]).view(-1, len(x))
    wrong = torch.zeros((), dtype=torch.int64, device=x.device)
    call = functools.partial(pattern.call, group_name=pattern.comm.name)

    def turn() -> None:
        results = []
        for factor in _FACTORS:
            results.append(call(torch.mul(x, factor, out=inputs[0])))
            inputs[0].fill_(torch.nan)
        for factor, given in zip(_FACTORS, inputs, strict=True):
            torch.mul(x, factor, out=given)
        results += [call(given) for given in inputs]
        for factor, result in zip(2 * _FACTORS, results, strict=True):
            wrong.add_((result != pattern.expected * factor).sum())

    turn()
    repeat, turns = _on_busy_gpu(turn, context.rank) if x.is_cuda else turn, 1
    for _ in _timing.for_seconds(seconds):
        for _ in range(_TURNS_BETWEEN_LOOKS):
            repeat()
        turns += _TURNS_BETWEEN_LOOKS
        pattern.comm.check()
    return 2 * len(_FACTORS) * turns, int(wrong)


def _on_busy_gpu(turn: Callable[[], None], seed: int) -> Callable[[], None]:
    graph, other, chance = torch.cuda.CUDAGraph(), torch.cuda.Stream(), random.Random(seed)
    with torch.cuda.graph(graph):
        turn()
    with torch.cuda.stream(other):
        traffic = torch.zeros(_TRAFFIC_BYTES, dtype=torch.uint8, device="cuda")

    def replay() -> None:
        if chance.random() < 0.3:
            _torch_private.hold_gpu(cycles=chance.randrange(100_000))
        if chance.random() < 0.3 and other.query():
            with torch.cuda.stream(other):
                traffic.add_(1)
        graph.replay()

    return replay
