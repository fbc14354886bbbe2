"""Shapes for tracing, and program order under torch.compile.

The compiler would drop a call whose result is unused, merge two equal ones, and reorder the rest,
each of which pairs the wrong calls across ranks. So every call is traced as a twin that has a side
effect and a number of its own, and Inductor is made to follow the numbers.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mylib import _torch_private
from mylib._native import private, public

# Whether a CUDA graph may capture each.
_twins: dict[Any, bool] = {}
# A backward that made one of these again would take a later message, since no send is made again.
_RECEIVING = (private.numbered_recv.default, private.numbered_sendrecv.default)


@functools.cache
def _prepare_inductor() -> None:
    for twin, capturable in _twins.items():
        _torch_private.keep_in_order(twin, capturable)


def _faked(twin: Any, shapes: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Checks nothing. A refusal at run time is counted, and one while tracing would not be."""
    # Inductor runs the fakes of any graph before it lowers it, also of one that it did not trace.
    if "torch._inductor.lowering" in sys.modules:
        _prepare_inductor()
    if any(map(_torch_private.is_real, _torch_private.tensors_in(args))):
        # Another argument, on the meta device, has brought a real call here. The kernel refuses it.
        return _torch_private.run_for_real(twin, args, options)
    return shapes(*args, **options)


def _traced(twin: Any, number: int, *args: Any, **options: Any) -> Any:
    _prepare_inductor()
    place, first = next((i, arg) for i, arg in enumerate(args) if isinstance(arg, Tensor))
    if isinstance(count := first.numel(), int) and count <= 1:
        # It may be a constant, which its copy is not. `never_fold` would not do for the twin:
        # checkpointing wraps a random operator in another, which has no number.
        first = torch.empty(first.shape, dtype=first.dtype, device=first.device).copy_(first)
    with _torch_private.never_recomputed() if twin in _RECEIVING else contextlib.nullcontext():
        return twin(*args[:place], first, *args[place + 1 :], **options, number=number)


def _register(packet: Any, fake: Callable[..., Any], traced: Callable[..., Any]) -> None:
    torch.library.register_fake(packet.default, fake)
    _torch_private.on_functionalization(packet.default, traced)
    _torch_private.never_drop(packet)
    _torch_private.never_fold(packet.default)


def register_shapes(op: Any, shapes: Callable[..., Any]) -> Callable[..., Any]:
    """Registers the fake of `op`, and returns it. An operator that sends nothing needs no more."""

    def fake(*args: Any, **options: Any) -> Any:
        return _faked(op, shapes, *args, **options)

    torch.library.register_fake(op, fake)
    return fake


def _register_twin(name: str, shapes: Callable[..., Any], capturable: bool) -> tuple[Any, Any]:
    """Returns the twin and its fake."""
    packet = getattr(private, f"numbered_{name}")
    twin = packet.default
    _twins[twin] = capturable
    fake = register_shapes(twin, shapes)
    _torch_private.never_drop(packet)
    return twin, fake


def register_collective(name: str, shapes: Callable[..., Any], capturable: bool = True) -> None:
    """For `mylib::car_<name>` and its twin. `shapes` makes the outputs from their arguments."""
    twin, fake = _register_twin(name, shapes, capturable)
    _register(getattr(public, f"car_{name}"), fake, functools.partial(_traced, twin))


def register_without_result(name: str, shapes: Callable[..., Any] | None = None) -> None:
    """For `mylib::car_<name>`. If that ends in "_", its twin's result is copied to its first
    argument. `shapes` is for a twin that is not yet registered."""
    stem = name.removesuffix("_")
    if shapes is not None:
        _register_twin(stem, shapes, capturable=True)
    twin = getattr(private, f"numbered_{stem}").default

    def fake(*args: Any, **options: Any) -> None:
        _faked(twin, like_input, *args, **options)

    def traced(number: int, first: Tensor, *rest: Any, **options: Any) -> None:
        result = _traced(twin, number, first, *rest, **options)
        if name != stem:
            first.copy_(result)

    _register(getattr(public, f"car_{name}"), fake, traced)


def like_input(input: Tensor, *rest: Any, **options: Any) -> Tensor:
    return input.new_empty(input.shape)


register_collective("allreduce", like_input)
register_without_result("allreduce_")
