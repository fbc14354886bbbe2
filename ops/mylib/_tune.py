"""python -m mylib tune: times each kernel at each size, and writes the winners to a file."""

import argparse
import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable

import torch

import mylib
from mylib import _alternatives, _commands, _stored, _timing, _tuning
from mylib.testing import Context

_NCCL, _WINDOW = _OF_NCCL = "nccl", "nccl_window"
# A kernel is also tried with other numbers of blocks, where the link decides its time.
_WITH_BLOCKS = ["pull_two_shot/16", "push_in_turns/2", "push_in_turns/32"]
_LEAST_WITH_BLOCKS = 256 * _timing.KIB
# What wins here is taken for all smaller sizes too.
_SMALLEST = 2 * _timing.KIB
# A kernel gives way only to one that is so much faster, or noise would cut the ranges up.
_MARGIN = 1.02
# A one-shot that takes so many times as long as a two-shot only falls further behind.
_HOPELESS = 3

# A call, after the tensor that it reduces.
_Form = tuple[torch.Tensor, Callable[[], object]]


@dataclasses.dataclass(frozen=True)
class Measured:
    device: str
    hardware: str
    where: str
    times: dict[int, dict[str, float]]
    """Microseconds, by size and kernel. A kernel's name may end with a slash and its blocks."""
    is_left_to_nccl: bool
    """The largest size, without a tuning."""
    rounds: dict[int, dict[str, list[float]]] = dataclasses.field(default_factory=dict)
    """The times of which `times` has the medians."""
    advice: str = ""
    """On what a tuning file cannot set."""

    def beats(self, size: int, winner: str, loser: str) -> bool:
        """Whether the difference is more than noise. One disturbed round of the winner is excused.

        Two kernels that are equally fast pass by chance once in 400 tries.
        """
        times, rounds = self.times[size], self.rounds.get(size)
        if _MARGIN * times[winner] >= times[loser]:
            return False
        return rounds is None or sorted(rounds[winner])[-2] < min(rounds[loser])

    def unbeaten(self, size: int) -> list[str]:
        """The custom kernels that no other one beats."""
        custom = [kernel for kernel in self.times[size] if kernel not in _OF_NCCL]
        return [kernel for kernel in custom if not any(self.beats(size, k, kernel) for k in custom)]

    def form_of_nccl(self) -> str:
        """A window takes memory, so it must win at the largest size."""
        largest = max(self.times)
        wins = _WINDOW in self.times[largest] and self.beats(largest, _WINDOW, _NCCL)
        return _WINDOW if wins else _NCCL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=_commands.path,
        help="its other groups are kept (default: $MYLIB_TUNING, or ~/.config/mylib/tuning.json)",
    )
    _commands.add_measuring(parser)


def main(options: argparse.Namespace) -> int:
    path = options.output or _tuning.usual_path()
    if path is None:
        raise _commands.UsageError("MYLIB_TUNING is empty; pass --output")
    _commands.check_writable(path)
    try:
        if _stored.has_content(path):
            _tuning.read(path)
    except ValueError as error:
        raise _commands.UsageError(f"{error}; repair it, or move it away") from None
    doubling = _commands.doubling_sizes(_SMALLEST, options)
    options.sizes = sorted({*doubling, *(size * 3 // 2 for size in doubling[:-1])})
    if (measured := _commands.measure_on_all_ranks(_on_rank, options)) is None:
        return 0
    if not measured.times:
        raise _commands.UsageError(f"{measured.hardware} has no custom kernels to choose from")
    tuning = tuning_of(measured)
    _tuning.add(path, tuning)
    print(_report(measured, tuning))
    print(f"Wrote {path}" + " (pass it to mylib.init as tuning)" * (path != _tuning.usual_path()))
    return 0


def _on_rank(context: Context, options: argparse.Namespace) -> Measured:
    sizes = _commands.with_progress(options.sizes, context, options)
    measured = measure(context, sizes, options.inputs, options.transport)
    if not measured.times or options.transport != "auto" or "peer memory" not in measured.hardware:
        return measured
    size, others = max(measured.times), [_alternatives.HOST_MEMORY]
    times = _alternatives.measure(context, tuning_of(measured), others, [size])[size]
    if _alternatives.HOST_MEMORY.name not in times:
        return measured
    found = _alternatives.advice(size, times)
    advice = "Tuned, {}. {}".format(*found) if found else "Host memory is not clearly faster."
    return dataclasses.replace(measured, advice=advice)


def _range_of(up_to: int, name: str) -> _tuning.Range:
    kernel, _, blocks = name.partition("/")
    return _tuning.Range(up_to, kernel, int(blocks) if blocks else None)


def connect(context: Context, kernel: str, transport: str = "auto") -> mylib.Communicator:
    """Collective. It takes that kernel for all that it can. One for NCCL has the defaults."""
    ranges = [] if kernel in _OF_NCCL else [_range_of(_alternatives.UNLIMITED, kernel)]
    return mylib.init(
        device=context.device,
        max_bytes=_alternatives.UNLIMITED if ranges else None,
        transport=transport,
        name=f"only {kernel}",
        tuning=_tuning.Tuning(context.device.type, "", ranges),
        nccl_window=kernel == _WINDOW,
    )


def measure(
    context: Context,
    sizes: Iterable[int],
    inputs: str,
    transport: str = "auto",
    kernels_only: bool = False,
) -> Measured:
    """Collective. `sizes` rise. `kernels_only` leaves out NCCL, and other numbers of blocks."""
    times: dict[int, dict[str, float]] = {}
    rounds: dict[int, dict[str, list[float]]] = {}
    with contextlib.ExitStack() as stack, torch.inference_mode():

        def connected(kernel: str) -> mylib.Communicator:
            return stack.enter_context(connect(context, kernel, transport))

        is_thorough = context.device.type == "cuda" and not kernels_only
        comms = {name: connected(name) for name in [*_tuning.KERNELS, *_WITH_BLOCKS * is_thorough]}
        untuned = connected(_NCCL)
        x = torch.empty(0, device=context.device)
        # A group may lack NCCL, and NCCL may lack windows.
        with contextlib.suppress(ValueError, RuntimeError):
            if is_thorough and untuned.explain(x, algorithm=_NCCL).route == _NCCL:
                comms[_NCCL] = untuned
                comms[_WINDOW] = connected(_WINDOW)
        for size in sizes if untuned.explain(x).kernel else ():
            x, expected = _timing.make_input(context, size)
            forms = {
                kernel: _verified(comm, kernel, x, expected, inputs)
                for kernel, comm in comms.items()
                if kernel in _OF_NCCL or _is_tried(kernel, comm, x)
            }
            rounds[size] = _rounds_of(context, forms, x, untuned.name)
            found = times[size] = {k: statistics.median(each) for k, each in rounds[size].items()}
            # Noise can make a time very short, but not in all rounds.
            if found.get("pull_one_shot", 0) > _HOPELESS * max(rounds[size]["pull_two_shot"]):
                del comms["pull_one_shot"]
        for comm in comms.values():
            comm.check()
        is_left = untuned.explain(x).route == _NCCL
    where = _timing.where(context)
    return Measured(context.device.type, untuned.hardware, where, times, is_left, rounds)


def _is_tried(name: str, comm: mylib.Communicator, x: torch.Tensor) -> bool:
    _, kernel, blocks = _range_of(0, name)
    return comm.explain(x).kernel == kernel and (blocks is None or x.nbytes >= _LEAST_WITH_BLOCKS)


def _verified(
    comm: mylib.Communicator, kernel: str, x: torch.Tensor, expected: torch.Tensor, inputs: str
) -> _Form:
    given = comm.empty(x.shape, x.dtype).copy_(x) if inputs == "empty" else x.clone()
    algorithm = _NCCL if kernel in _OF_NCCL else "auto"
    return given, _timing.our_allreduce(comm, given, expected, algorithm)


def _rounds_of(
    context: Context, forms: dict[str, _Form], x: torch.Tensor, group_name: str
) -> dict[str, list[float]]:
    """A GEMM leaves the caches cold and starts the next kernel late, which changes the winners."""
    if not x.is_cuda:
        timers = {name: _timing.timer(context, call, x.nbytes) for name, (_, call) in forms.items()}
        return _timing.rounds(timers)
    gemms = _timing.BetweenGemms(x, _timing.gate_after_gemm(context, group_name))
    return gemms.rounds({name: gemms.timer(*form) for name, form in forms.items()})


def _ranges_of(measured: Measured) -> list[_tuning.Range]:
    """As few ranges as leave no size to a beaten kernel, so that noise makes no crossover."""
    runs: list[tuple[list[int], list[str]]] = []
    for size in measured.times:
        unbeaten = measured.unbeaten(size)
        if runs and (common := [kernel for kernel in runs[-1][1] if kernel in unbeaten]):
            runs[-1] = ([*runs[-1][0], size], common)
        else:
            runs.append(([size], unbeaten))

    def fastest(sizes: list[int], kernels: list[str]) -> str:
        return min(kernels, key=lambda k: sum(math.log(measured.times[size][k]) for size in sizes))

    return [_range_of(sizes[-1], fastest(sizes, kernels)) for sizes, kernels in runs]


def tuning_of(measured: Measured) -> _tuning.Tuning:
    ranges, max_bytes, nccl = _ranges_of(measured), 0, measured.form_of_nccl()
    for size, found in measured.times.items():
        best = min(measured.unbeaten(size), key=found.__getitem__)
        if nccl not in found or not measured.beats(size, nccl, best):
            max_bytes = size
    # Nothing is known of larger sizes, so the default stands unless it was found wrong.
    is_news = max_bytes < max(measured.times) or measured.is_left_to_nccl
    return _tuning.Tuning(
        measured.device, measured.hardware, ranges, max_bytes if is_news else None, nccl == _WINDOW
    )


def _report(measured: Measured, tuning: _tuning.Tuning) -> str:
    kernels = list(dict.fromkeys(kernel for found in measured.times.values() for kernel in found))
    rows = [["size", *kernels, "chosen"]]
    for size, found in measured.times.items():
        _, kernel, blocks = next(each for each in tuning.ranges if size <= each.up_to)
        chosen = kernel if blocks is None else f"{kernel}/{blocks}"
        is_above = tuning.max_bytes is not None and size > tuning.max_bytes
        cells = [f"{found[kernel]:.2f}" if kernel in found else "" for kernel in kernels]
        rows.append(
            [_timing.size_name(size), *cells, measured.form_of_nccl() if is_above else chosen]
        )
    width = 2 + max(map(len, kernels))
    lines = ["".join(f"{cell:>{width}}" for cell in row) for row in rows]
    if tuning.max_bytes is not None and tuning.max_bytes < max(measured.times):
        limit = _timing.size_name(tuning.max_bytes)
        lines.append(
            f"NCCL is faster above {limit}, and will take those sums. It rounds differently."
        )
    lines += [measured.advice] if measured.advice else []
    return "\n".join([measured.hardware, measured.where, "Microseconds a call", *lines])
