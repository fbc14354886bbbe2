"""The modes that torch keeps for each thread. Their interfaces are private."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils import _python_dispatch

Result = TypeVar("Result")

dispatch_modes = torch._C._len_torch_dispatch_stack
"""Gives their count."""


def run_without_modes(call: Callable[..., Result], *args: Any) -> Result:
    """Runs it as a new thread would, since another thread may have queued it.

    Most threads have no mode but inference, so each kind is set aside only where it is on.
    """
    if torch.is_inference_mode_enabled():
        with torch._C._InferenceMode(False):
            return run_without_modes(call, *args)
    if (
        dispatch_modes()
        or torch._C._len_torch_function_stack()
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
    ):
        with _other_modes_set_aside():
            return call(*args)
    return call(*args)


@contextlib.contextmanager
def _other_modes_set_aside() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            mode = torch._C._pop_torch_function_stack()
            stack.callback(torch._C._push_on_torch_function_stack, mode)
        stack.enter_context(_python_dispatch._disable_current_modes())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C._DisableFuncTorch())
        yield


class _Interceptor(_python_dispatch.TorchDispatchMode):
    """Makes `call` in place of a c10d operator."""

    def __init__(self, call: Callable[[], dist.Work]) -> None:
        super().__init__()
        self.call = call
        self.work: dist.Work | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        self.work = self.call()
        boxed = self.work.boxed()
        return boxed if len(func._schema.returns) == 1 else (args[0], boxed)


def shown_to_modes(dispatched: Callable[[], dist.Work], call: Callable[[], dist.Work]) -> dist.Work:
    """Lets the dispatch modes see the c10d operator of `dispatched`, but runs `call` for it.

    A mode that traces comes below any that we could add, so under one `dispatched` runs as it is.
    """
    if any(mode.is_infra_mode() for mode in _python_dispatch._get_current_dispatch_mode_stack()):
        return dispatched()
    interceptor = _Interceptor(call)
    with _python_dispatch._disable_current_modes() as above, contextlib.ExitStack() as stack:
        for mode in [interceptor, *reversed(above)]:
            _python_dispatch._push_mode(mode)
            stack.callback(_python_dispatch._pop_mode)
        work = dispatched()
    return interceptor.work or work
