"""One rank's soak: rounds of calls, each round drawn from new cases."""

import contextlib
import ctypes
import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import mylib
from mylib import _timing, _torch_private
from mylib._soak.cases import Capturer, Case, Maker
from mylib.testing import Context

_CASES_IN_ROUND = 100
_CALLS_IN_ROUND = 10_000
# So many are queued before their results are looked at.
_CASES_IN_BURST = 100
# A case with a larger result is drawn less often.
_SMALL_BYTES = 2**16

# The options of each communicator, and how often a case takes it.
_ROUTES: dict[str, tuple[dict[str, Any], int]] = {
    "soak": ({}, 90),
    "soak over host memory": ({"transport": "host"}, 8),
    "soak over NCCL": ({"max_bytes": 0}, 1),
}


def soak(
    context: Context, calls: int, seed: int, seconds: float = math.inf, terminal: str | None = None
) -> str:
    """Returns a report, or raises at the first wrong result. It ends at the first of its limits."""
    with contextlib.ExitStack() as stack, torch.inference_mode():
        comms, notes = _connect(context, stack)
        soaker = _Soaker(context, comms, seed)
        show = stack.enter_context(_progress_bar(calls, terminal if context.rank == 0 else None))
        memory = []
        began = time.monotonic()
        for _ in _timing.for_seconds(seconds):
            soaker.run_round(min(calls, soaker.calls + min(_CALLS_IN_ROUND, calls // 4 + 1)))
            memory.append((soaker.calls, _memory_in_use(context)))
            show(soaker.calls)
            if soaker.calls >= calls:
                break
        seconds = time.monotonic() - began
        over_nccl = sum(comm.stats()["calls"]["nccl"] for comm in [context.comm, *comms])
    on_gpu = context.device.type == "cuda"
    where = f"{torch.cuda.get_device_name()}, {context.placement}" if on_gpu else "the CPU"
    lines = [f"{soaker.calls} calls on {context.world_size} ranks ({where}) in {seconds:.0f} s"]
    if on_gpu:
        lines.append(f"{soaker.replayed} were replayed; {over_nccl} were issued to NCCL")
    for part in sorted({(len(memory) - 1) * quarter // 4 for quarter in (1, 2, 3, 4)}):
        lines.append("After {} calls: {}".format(*memory[part]))
    return "\n".join([*lines, *notes, "Every result was right."])


@contextlib.contextmanager
def _progress_bar(calls: int, terminal: str | None) -> Iterator[Callable[[int], object]]:
    """Gives a function that shows how many calls have been made, if there is a terminal."""
    if terminal is None:
        yield lambda made: None
        return
    from tqdm import tqdm

    with (
        open(terminal, "w") as file,
        tqdm(total=calls, file=file, unit="call", leave=False, dynamic_ncols=True) as bar,
    ):
        yield lambda made: bar.update(min(made, calls) - bar.n)


def _connect(
    context: Context, stack: contextlib.ExitStack
) -> tuple[list[mylib.Communicator], list[str]]:
    comms, notes = [], []
    for name, (options, _) in _ROUTES.items():
        if options and context.device.type == "cpu":
            continue
        try:
            comm = mylib.init(device=context.device, name=name, deterministic=True, **options)
        except RuntimeError as error:
            if not options:
                raise
            notes.append(f"No {name}: {error}")
        else:
            comms.append(stack.enter_context(comm))
    return comms, notes


def _memory_in_use(context: Context) -> str:
    on_gpu = context.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    # What the allocator keeps for later would hide a small leak.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    free, total = torch.cuda.mem_get_info() if on_gpu else (0, 0)
    # What torch holds for the graphs grows to the most that any round has needed.
    of_torch = torch.tensor(torch.cuda.memory_reserved() if on_gpu else 0)
    if context.placement != "own-gpu":
        dist.all_reduce(of_torch)
    sizes = torch.tensor([resident, total - free - int(of_torch)])
    dist.all_reduce(sizes, dist.ReduceOp.MAX)
    host, gpu = (sizes / 2**20).tolist()
    return (
        f"up to {host:.1f} MiB resident on a rank"
        + f", {gpu:.0f} MiB on a GPU beside torch's" * on_gpu
    )


class _Soaker:
    def __init__(self, context: Context, comms: Sequence[mylib.Communicator], seed: int) -> None:
        self.calls = self.replayed = 0
        self._context, self._comms, self._seed = context, comms, seed
        self._on_gpu = context.device.type == "cuda"
        self._capturer = Capturer() if self._on_gpu else None
        self._maker = Maker(seed, comms[0])
        self._shared = random.Random(f"order {seed}")
        self._own = random.Random(f"pauses {seed} {context.rank}")
        probe = torch.empty(1, device=context.device)
        self._has_nccl = any(comm.explain(probe).route == "nccl" for comm in comms)

    def run_round(self, until: int) -> None:
        cases = self._make_cases()
        weights = [1 / max(case.shared_bytes, _SMALL_BYTES) for case in cases]
        while self.calls < until:
            burst = self._shared.choices(cases, weights, k=min(_CASES_IN_BURST, until - self.calls))
            results = []
            for case in burst:
                self._maybe_pause()
                results.append(case.call())
            self._verify(burst, results)
            self.calls += sum(case.calls for case in burst)
            self.replayed += sum(case.calls for case in burst if case.calls > 1)

    def _make_cases(self) -> list[Case]:
        names = [comm.name for comm in self._comms]
        drawn = self._shared.choices(names, [_ROUTES[name][1] for name in names], k=_CASES_IN_ROUND)
        cases = [self._maker.any_case(name) for name in drawn]
        if self._has_nccl:
            cases.append(self._maker.allreduce(self._context.comm.name, in_nccl=True))
        if self._capturer is not None:
            capturable = [case for case in cases if case.capturable]
            cases += [self._capturer.captured(self._shared.sample(capturable, 8)) for _ in range(8)]
        return cases

    def _maybe_pause(self) -> None:
        chance = self._own.random()
        if chance < 0.0005:
            time.sleep(self._own.uniform(0, 0.003))
        elif chance < 0.005 and self._on_gpu:
            _torch_private.hold_gpu(cycles=self._own.randrange(300_000))

    def _verify(self, burst: Sequence[Case], results: Sequence[torch.Tensor]) -> None:
        right = torch.equal(torch.cat(list(results)), torch.cat([case.expected for case in burst]))
        for comm in [self._context.comm, *self._comms]:
            comm.check()
        if right:
            return
        number = self.calls
        for case, result in zip(burst, results, strict=True):
            number += case.calls
            if not torch.equal(result, case.expected):
                raise AssertionError(
                    f"rank {self._context.rank} got a wrong result in call {number} of seed "
                    f"{self._seed}: {case.label}"
                )
