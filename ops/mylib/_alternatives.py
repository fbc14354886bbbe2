"""Times other ways to set a GPU group up, for `tune` and `accept`, and says which would pay."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import mylib
from mylib import _timing, _tuning
from mylib.testing import Context

USUAL = "as it is"
UNLIMITED = 2**62
# A smaller gain is not worth a user's trouble.
_MARGIN = 1.1
_TUNE = "Run `python -m mylib tune`."


@dataclasses.dataclass(frozen=True)
class Alternative:
    name: str
    options: Mapping[str, Any]
    """For `mylib.init`."""
    remedy: str
    route: str = "custom"
    kernel: str | None = None
    """It is left out unless a call takes its route, and any kernel that it names."""


HOST_MEMORY = Alternative(
    "host memory",
    {"transport": "host", "tuning": ""},
    "Set MYLIB_TRANSPORT=host, and run `python -m mylib tune` with that.",
)


def _forcing(kernel: str, blocks: int | None = None) -> Alternative:
    tuning = _tuning.Tuning("cuda", "", [_tuning.Range(UNLIMITED, kernel, blocks)], UNLIMITED)
    name = kernel if blocks is None else f"{kernel} with {blocks} blocks"
    return Alternative(name, {"tuning": tuning}, _TUNE, kernel=kernel)


ALL = [
    Alternative(
        "NCCL",
        {"max_bytes": 0, "nccl_window": False, "tuning": ""},
        f"{_TUNE} NCCL rounds its sums differently.",
        "nccl",
    ),
    Alternative(
        "NCCL with a symmetric window",
        {"max_bytes": 0, "nccl_window": True, "tuning": ""},
        "Pass nccl_window=True, or on one host run `python -m mylib tune`.",
        "nccl",
    ),
    HOST_MEMORY,
    _forcing("pull_two_shot"),
    _forcing("pull_two_shot", 16),
    _forcing("push_in_turns", 2),
    _forcing("push_in_turns", 8),
]


def measure(
    context: Context, tuning: Any, alternatives: Sequence[Alternative], sizes: Sequence[int]
) -> dict[int, dict[str, float]]:
    """Collective. Microseconds by size and name. USUAL is a group with just that `tuning`."""
    times = {}
    with contextlib.ExitStack() as stack:

        def connect(name: str, **options: Any) -> mylib.Communicator:
            return stack.enter_context(mylib.init(device=context.device, name=name, **options))

        usual, others = connect(USUAL, tuning=tuning), []
        for each in alternatives:
            # All ranks are told if this machine lacks what it needs.
            with contextlib.suppress(RuntimeError):
                others.append((each, connect(each.name, **each.options)))
        for size in sizes:
            x, expected = _timing.make_input(context, size)
            comms = [usual, *(comm for each, comm in others if _applies(each, comm.explain(x)))]
            calls = {comm.name: _timing.our_allreduce(comm, x, expected) for comm in comms}
            timers = {name: _timing.on_clock(call, 8) for name, call in calls.items()}
            times[size] = _timing.race(timers)
            for comm in comms:
                comm.check()
    return times


def _applies(alternative: Alternative, plan: mylib.Plan) -> bool:
    return plan.route == alternative.route and alternative.kernel in (None, plan.kernel)


def advice(size: int, times: Mapping[str, float]) -> tuple[str, str] | None:
    """Gives what is clearly faster at that size, if anything is, and the remedy."""
    best = min(times, key=times.__getitem__)
    if times[USUAL] <= _MARGIN * times[best]:
        return None
    gain = f"{times[USUAL] / times[best]:.1f} times as fast"
    remedy = next(each.remedy for each in ALL if each.name == best)
    return f"at {_timing.size_name(size)}, a sum would be {gain} through {best}", remedy
