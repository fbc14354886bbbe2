"""Times calls on all ranks, in rounds that alternate between contenders."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mylib import Communicator
from mylib.testing import Context

KIB, MIB = 2**10, 2**20
ROUNDS = 7
_OUR_NAME, DISTRIBUTED, _WRONG_SUM = "mylib", "torch.distributed", "gave a wrong sum"
WRONG_SUMS_ON_OUR_ROUTES = [f"{name} {_WRONG_SUM}" for name in (_OUR_NAME, DISTRIBUTED)]
"""How `verify` starts its error for `our_allreduce`, and for NCCL, which that may take too."""

Name = TypeVar("Name")


def race(contenders: Mapping[Name, Callable[[], float]]) -> dict[Name, float]:
    """Gives the median of each contender's `rounds`."""
    return {name: statistics.median(times) for name, times in rounds(contenders).items()}


def rounds(contenders: Mapping[Name, Callable[[], float]]) -> dict[Name, list[float]]:
    """Each contender returns a time. Gives the slowest rank's time in each round."""
    times = torch.empty(ROUNDS + 1, len(contenders), dtype=torch.float64)
    for row in times:
        for column, measure in enumerate(contenders.values()):
            dist.barrier()
            row[column] = measure()
    dist.all_reduce(times, dist.ReduceOp.MAX)
    # The first round only warms up.
    return dict(zip(contenders, times[1:].t().tolist(), strict=True))


def for_seconds(seconds: float) -> Iterator[None]:
    """Collective. One turn at least, and equally many on all ranks."""
    end, is_over = time.monotonic() + seconds, torch.zeros(())
    while not is_over:
        yield
        dist.all_reduce(is_over.fill_(time.monotonic() > end), dist.ReduceOp.MAX)


def captured(call: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return graph


def in_graph(call: Callable[[], object], calls: int) -> Callable[[], float]:
    """Returns a function that gives the microseconds a call takes, back to back in a graph."""
    graph = captured(call, calls)

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay brings the ranks into step.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / calls

    # The graph does not hold the call's tensors.
    vars(measure)["call"] = call
    return measure


def on_clock(call: Callable[[], object], calls: int) -> Callable[[], float]:
    """The same for eager calls, until the device is done."""

    def finish() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def measure() -> float:
        if torch.cuda.is_initialized():
            # It brings the ranks into step.
            call()
        finish()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        return (time.perf_counter() - began) / calls * 1e6

    return measure


def gate_after_gemm(context: Context, group_name: str = "") -> Callable[[], object]:
    """Where more than two ranks share a GPU, the grids that wait for a late one may leave its GEMM
    no room, for ever. There car_linear first meets its peers with one block. This does the same
    for any other call."""
    if context.placement == "own-gpu" or context.world_size <= 2:
        return lambda: None
    nothing = torch.empty(0, device=context.device)
    return functools.partial(torch.ops.mylib.car_allreduce_, nothing, group_name=group_name)


class BetweenGemms:
    """Times calls as a model makes them: each sums one GEMM's product, and feeds another GEMM."""

    _WIDTH, _INNER = 4096, 256
    _LEAST_MICROSECONDS = 0.01

    def __init__(self, like: torch.Tensor, gate: Callable[[], object]) -> None:
        """The calls' tensors have the size and dtype of `like`. `gate` precedes each call."""
        self._width = math.gcd(like.numel(), self._WIDTH)
        self._calls = max(calls_in_graph(like.nbytes) // 4, 2)
        self._gate = gate
        # A GEMM on zeros draws less power, and so runs at a higher clock than a model's.
        generator = torch.Generator(like.device).manual_seed(dist.get_rank())
        self._narrow, self._weight, self._next = (
            like.new_empty(rows, self._INNER).normal_(generator=generator)
            for rows in (like.numel() // self._width, self._width, like.numel() // self._width)
        )
        self._spare = torch.empty_like(like)
        # cuBLAS cannot start within a capture.
        self._layer(self._spare, lambda: self._spare)

    def timer(self, product: torch.Tensor, call: Callable[[], Any]) -> Callable[[], float]:
        """The first GEMM writes `product`, and `call` returns its sum. The time includes both."""
        return in_graph(functools.partial(self._layer, product, call), self._calls)

    def rounds(self, timers: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
        """Gives the `rounds` of such timers, less the time that the GEMMs take alone."""
        times = rounds({**timers, "": self.timer(self._spare, lambda: self._spare)})
        alone = statistics.median(times.pop(""))
        return {
            name: [max(time - alone, self._LEAST_MICROSECONDS) for time in each]
            for name, each in times.items()
        }

    def _layer(self, product: torch.Tensor, call: Callable[[], Any]) -> None:
        torch.mm(self._narrow, self._weight.T, out=product.view(-1, self._width))
        self._gate()
        torch.mm(call().view(-1, self._width), self._weight, out=self._next)


def timer(
    context: Context, call: Callable[[], object], size: int, eager: bool = False
) -> Callable[[], float]:
    """For a call on `size` bytes."""
    if context.device.type == "cuda" and not eager:
        return in_graph(call, calls_in_graph(size))
    return on_clock(call, max(2, min(40, 64 * MIB // size)))


def calls_in_graph(size: int) -> int:
    """Enough that what a replay costs once counts for little."""
    return max(4, min(200, 256 * MIB // size))


def make_input(
    context: Context, size: int, dtype: torch.dtype = torch.bfloat16
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's `size` bytes, and the sum over the ranks, which is exact in any order."""
    most = max(1, min(15, 256 // context.world_size))
    count, period = size // dtype.itemsize, 1009

    def of(rank: int) -> torch.Tensor:
        # The same on every kind of GPU, which random numbers are not.
        places = torch.arange(period, device=context.device) * (2 * rank + 1) + size
        return (places % period % (2 * most + 1) - most).to(dtype)

    total = sum(map(of, range(1, context.world_size)), of(0))
    repeats = -(-count // period)
    return of(context.rank).repeat(repeats)[:count], total.repeat(repeats)[:count]


def verify(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(result, expected):
        raise RuntimeError(f"{name} {_WRONG_SUM} for {expected.nbytes} bytes")


def our_allreduce(
    comm: Communicator, x: torch.Tensor, expected: torch.Tensor, algorithm: str = "auto"
) -> Callable[[], object]:
    """Verifies the call that it returns. On the CPU that is in place, or the allocator's page
    faults would decide the time."""
    op = torch.ops.mylib.car_allreduce if x.is_cuda else torch.ops.mylib.car_allreduce_
    call = functools.partial(op, x, algorithm=algorithm, group_name=comm.name)
    result = call()
    verify(_OUR_NAME, x if result is None else result, expected)
    if result is None:
        x.zero_()
    return call


def size_name(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size / unit:g} {name}"


def where(context: Context) -> str:
    if context.device.type == "cpu":
        return f"CPU processes, torch {torch.__version__}"
    link = "" if context.placement == "own-gpu" else "; one GPU, so not an NVLink figure"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {context.placement}{link}"
