"""Raises a failed call before the scheduler reads that step's tokens.

A failed GPU call only fills its output with NaN, from which SGLang would sample tokens. The host
has run ahead by then, and a graph's replay passes through none of our code.
"""

from collections.abc import Callable
from typing import Any

from _mylib_sglang.groups import carried


def forward(original: Callable[..., Any], runner: Any, *args: Any, **options: Any) -> Any:
    """A draft model's step needs no end of ours, since its tokens are verified."""
    output = original(runner, *args, **options)
    if not runner.is_draft_worker:
        for each in carried.values():
            each.carrier.end_step()
    return output


def process_result(original: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    for each in carried.values():
        # A step has this event if the next may be running already, and that must not be awaited.
        copied = getattr(result, "copy_done", None)
        try:
            if copied is None:
                each.carrier.car.check()
            else:
                copied.synchronize()
        finally:
            # A sampler may assert on a failed call's NaN, and CUDA's error would hide the cause.
            each.carrier.car.check(wait=False)
    return original(scheduler, batch, result)
