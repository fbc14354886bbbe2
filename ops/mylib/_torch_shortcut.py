"""Lets an eager call that records no gradient go straight to its C++ kernel.

Torch's stable ABI cannot read `requires_grad`, so our autograd kernels are in Python, and a visit
to one about doubles a small call's time on the host. The object in `torch.ops.mylib` is called from
Python anyway, and can tell beforehand when that kernel would only pass the call on. Calls that
reach the dispatcher in any other way still go through the autograd kernel.

Like `_torch_private`, this module uses torch's private interfaces.
"""

from typing import Any

import torch
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _AutoDispatchBelowADInplaceOrView,
    _has_torch_function,
    is_grad_enabled,
    is_inference_mode_enabled,
)
from torch._C._dynamo import eval_frame
from torch._ops import OpOverloadPacket
from torch.autograd import forward_ad


def _may_record(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """A `__torch_function__` or a transform runs before the autograd kernel, and may record
    gradients of its own."""
    arguments = (*args, *options.values()) if options else args
    return (
        (is_grad_enabled() and _any_requires_grad(*arguments))
        or forward_ad._current_level >= 0
        or _has_torch_function(arguments)
        or _are_functorch_transforms_active()
    )


class _OutOfPlace(OpOverloadPacket[..., Any]):
    def __call__(self, /, *args: Any, **options: Any) -> Any:
        # Inference mode skips the autograd kernel by itself.
        if is_inference_mode_enabled() or _may_record(args, options):
            return self._op(*args, **options)
        with _AutoDispatchBelowADInplaceOrView():
            return self._op(*args, **options)


class _InPlace(OpOverloadPacket[..., Any]):
    def __call__(self, /, *args: Any, **options: Any) -> None:
        if is_inference_mode_enabled() or not args or _may_record(args, options):
            self._op(*args, **options)
            return
        with _AutoDispatchBelowADInplaceOrView():
            self._op(*args, **options)
        torch.autograd.graph.increment_version(args[0])


# Where Dynamo has given a function up, it still tries to compile the functions that this one calls.
for _kind in (_OutOfPlace, _InPlace):
    eval_frame.set_code_exec_strategy(
        _kind.__call__.__code__,
        eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
    )


def install(packet: Any, in_place: bool = False) -> None:
    """`in_place` means the operator's first argument. A `__torch_function__` within a list is not
    seen, so an operator that takes a list of tensors must have no gradient."""
    packet.__class__ = _InPlace if in_place else _OutOfPlace
