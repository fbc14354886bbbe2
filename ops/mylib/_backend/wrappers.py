"""Lets Python code see through what torch wraps around a Python `Backend` and its works.

Torch has no hook for this, so a few of its methods are wrapped when the first such backend is made.
They answer as before for the groups and works of other backends.
"""

import functools
from typing import Any

import torch.distributed as dist

from mylib import _torch_distributed
from mylib._backend.messages import FromAnyRank
from mylib._backend.options import NAME
from mylib._backend.work import Work, behind


@functools.cache
def see_through(backend_class: type) -> None:
    _see_through_groups(backend_class)
    _see_through_holders()


def _see_through_groups(backend_class: type) -> None:
    """Torch names every group of a registered backend "custom"."""
    group_class: Any = dist.ProcessGroup
    own = group_class.name

    @functools.wraps(own)
    def name(self: dist.ProcessGroup) -> str:
        if (found := own(self)) != "custom":
            return found
        backends = (_torch_distributed.backend_of(self, kind) for kind in ("cpu", "cuda"))
        return NAME if any(isinstance(each, backend_class) for each in backends) else found

    group_class.name = name


def _see_through_holders() -> None:
    """The holder of a work gives a plain future, whose callbacks could make their collectives in a
    different order on each rank. It gives no error to Python, and in torch 2.14 never completes."""
    holder: Any = dist.Work
    names = ("get_future", "exception", "is_success", "is_completed", "result", "_source_rank")
    own = {name: getattr(holder, name) for name in names}

    def ours(work: dist.Work) -> Work | None:
        return behind(work, own["get_future"])

    # Each must have torch's name and call torch's method itself. Otherwise pybind11 would take it
    # for the override of a Python subclass, and call it again.
    def get_future(self: dist.Work) -> Any:
        work = ours(self)
        return own["get_future"](self) if work is None else work._future_for_callbacks()

    def exception(self: dist.Work) -> Any:
        work = ours(self)
        return own["exception"](self) if work is None else work.exception()

    def is_success(self: dist.Work) -> Any:
        work = ours(self)
        return own["is_success"](self) if work is None else work.is_success()

    def is_completed(self: dist.Work) -> Any:
        work = ours(self)
        return own["is_completed"](self) if work is None else work.is_completed()

    def result(self: dist.Work) -> Any:
        work = ours(self)
        return own["result"](self) if work is None else work.result()

    def _source_rank(self: dist.Work) -> Any:
        work = ours(self)
        return work._source_rank() if isinstance(work, FromAnyRank) else own["_source_rank"](self)

    for method in (get_future, exception, is_success, is_completed, result, _source_rank):
        method.__doc__ = own[method.__name__].__doc__
        setattr(holder, method.__name__, method)
