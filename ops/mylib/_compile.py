"""Shapes for tracing, and program order under torch.compile.

The compiler would drop a call whose result is unused, merge two equal ones, and reorder the rest,
each of which pairs the wrong calls across ranks. So every call is traced as a twin that has a side
effect and a number of its own, and Inductor is made to follow the numbers.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from mylib import _torch_private
from mylib._native import private, public


@functools.cache
def _prepare_inductor() -> None:
    _torch_private.keep_in_order(private.numbered_allreduce.default)


# The fakes check nothing. A refusal at run time is counted, and one while tracing would not be.
@torch.library.register_fake("mylib::car_allreduce")
def _fake(input: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    if _torch_private.is_real(input):
        # A bias on the meta device has brought a real call here. The kernel refuses it.
        return _torch_private.run_for_real(private.numbered_allreduce.default, input, bias, options)
    return input.new_empty(input.shape)


@torch.library.register_fake("mylib::car_allreduce_")
def _fake_in_place(input: Tensor, bias: Tensor | None = None, **options: Any) -> None:
    _fake(input, bias, **options)


@torch.library.register_fake("_mylib::numbered_allreduce")
def _fake_numbered(input: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    # Inductor runs the fakes of any graph before it lowers it, also of one that it did not trace.
    if "torch._inductor.lowering" in sys.modules:
        _prepare_inductor()
    return _fake(input, bias, **options)


def _traced(number: int, input: Tensor, bias: Tensor | None = None, **options: str) -> Tensor:
    _prepare_inductor()
    if isinstance(count := input.numel(), int) and count <= 1:
        # It may be a constant, which its copy is not. `never_fold` would not do for the twin:
        # checkpointing wraps a random operator in another, which has no number.
        input = torch.empty(input.shape, dtype=input.dtype, device=input.device).copy_(input)
    return private.numbered_allreduce.default(input, bias, **options, number=number)


def _traced_in_place(
    number: int, input: Tensor, bias: Tensor | None = None, **options: str
) -> None:
    input.copy_(_traced(number, input, bias, **options))


_torch_private.on_functionalization(public.car_allreduce.default, _traced)
_torch_private.on_functionalization(public.car_allreduce_.default, _traced_in_place)
for _packet in (public.car_allreduce, public.car_allreduce_, private.numbered_allreduce):
    _torch_private.never_drop(_packet)
for _packet in (public.car_allreduce, public.car_allreduce_):
    _torch_private.never_fold(_packet.default)
