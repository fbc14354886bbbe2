"""One rank's part of python -m mylib bench."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mylib
from mylib import _commands, _timing
from mylib._bench import symmetric
from mylib._bench.results import Point, Run
from mylib.testing import Context

# By library and kernel. Each has been verified.
Calls = dict[tuple[str, str], Callable[[], object]]


@dataclasses.dataclass(frozen=True)
class Settings:
    """As the command's options have them."""

    tuning: Path | str
    dtype: str = "bfloat16"
    inputs: str = "ordinary"
    transport: str = "auto"
    max_bytes: int | None = None
    eager: bool = False


def on_rank(context: Context, options: argparse.Namespace) -> Run:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    shown = functools.partial(_commands.with_progress, context=context, options=options)
    return measure(context, Settings(**given), options.sizes, shown)


def measure(
    context: Context,
    options: Settings,
    sizes: Sequence[int],
    with_progress: Callable[[Sequence[int]], Iterable[int]] = iter,
) -> Run:
    on_gpu, dtype = context.device.type == "cuda", getattr(torch, options.dtype)
    how = "in CUDA graphs" if on_gpu and not options.eager else "eager"
    notes = [_timing.where(context), f"{options.inputs} inputs, {how}; every result verified"]
    settings: dict[str, Any] = {"transport": options.transport, "max_bytes": options.max_bytes}
    group = _usual_group("nccl" if on_gpu else "gloo", notes)
    points = []
    with (
        mylib.init(device=context.device, name="bench", tuning=options.tuning, **settings) as comm,
        torch.inference_mode(),
    ):
        most = max(sizes) // dtype.itemsize
        reachable = comm.empty(most, dtype) if options.inputs == "empty" else None
        memory = _symmetric_memory(comm, most, dtype, notes)
        for size in with_progress(sizes):
            x, expected = _timing.make_input(context, size, dtype)
            given = x.clone() if reachable is None else reachable[: len(x)].copy_(x)
            plan = comm.explain(given)
            calls: Calls = {
                ("mylib", plan.kernel or plan.route): _timing.our_allreduce(comm, given, expected)
            }
            if group is not None:
                calls |= _of_distributed(group, x, expected)
            if memory:
                calls |= _of_symm_mem(memory, x, expected, is_ordinary=reachable is None)
            points += _fastest(context, calls, size, options.eager)
        comm.check()
    # Graphs that hold NCCL's communicator are gone by now, or this would wait for ever.
    if group is not None:
        dist.destroy_process_group(group)
    return Run(comm.hardware, context.world_size, options.dtype, notes, points)


def _fastest(context: Context, calls: Calls, size: int, eager: bool) -> list[Point]:
    """Of each library."""
    times = _timing.race({key: _timing.timer(context, calls[key], size, eager) for key in calls})
    best: dict[str, Point] = {}
    for (library, kernel), time in times.items():
        if library not in best or time < best[library].microseconds:
            best[library] = Point(library, size, time, kernel)
    return list(best.values())


def _usual_group(backend: str, notes: list[str]) -> dist.ProcessGroup | None:
    if not all(_commands.gathered(dist.is_backend_available(backend))):
        notes.append(f"No torch.distributed: this torch was built without {backend}")
        return None
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _of_distributed(group: dist.ProcessGroup, x: Tensor, expected: Tensor) -> Calls:
    given = x.clone()
    call = functools.partial(dist.all_reduce, given, group=group)
    call()
    _timing.verify(_timing.DISTRIBUTED, given, expected)
    given.zero_()
    return {(_timing.DISTRIBUTED, dist.get_backend(group)): call}


def _symmetric_memory(
    comm: mylib.Communicator, count: int, dtype: torch.dtype, notes: list[str]
) -> tuple[Tensor, bool] | None:
    if "peer memory" not in comm.hardware or comm.world_size not in (2, 4, 8):
        notes.append("No symm_mem: it needs 2, 4 or 8 GPUs with peer memory")
    elif dtype == torch.float16:
        notes.append("No symm_mem: it has no float16")
    else:
        memory, reason = None, ""
        try:
            memory = symmetric.empty(count, dtype, comm.device)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0] or "it failed"
        if not (reason := max(_commands.gathered(reason))):
            return memory
        notes.append(f"No symm_mem: {reason}")
    return None


def _of_symm_mem(
    memory: tuple[Tensor, bool], x: Tensor, expected: Tensor, is_ordinary: bool
) -> Calls:
    buffer = memory[0][: len(x)]
    calls = symmetric.allreduces(buffer, multicast=memory[1])
    if is_ordinary:
        calls = {name: symmetric.after_copy(x, buffer, call) for name, call in calls.items()}
        calls["one_shot_copy"] = symmetric.copying_allreduce(x, buffer)
    for name, call in calls.items():
        buffer.copy_(x)
        _timing.verify(f"symm_mem's {name}", call(), expected)
    return {("symm_mem", name): call for name, call in calls.items()}
