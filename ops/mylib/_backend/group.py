"""The backend as a whole `ProcessGroup`, for a torch that lets Python subclass nothing else.

Torch then drops the group that it has begun to set up, and c10d's dispatcher sees no call. This
class makes up for that where it can, and warns where it cannot.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _torch_distributed, _torch_modes
from mylib._backend.collectives import Collectives, tensors_in
from mylib._backend.limits import warn_once
from mylib._backend.messages import Block
from mylib._backend.options import NAME, BackendOptions, options_for
from mylib._backend.place import Place

_FALLBACKS = {"cpu": "gloo", "cuda": "nccl"}


class _EqualToProcessGroup(type(dist.ProcessGroup)):  # type: ignore[misc]
    """Dynamo takes an object for a process group only if its class equals torch's own."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dist.ProcessGroup

    __hash__ = type.__hash__


class CarGroup(Collectives, dist.ProcessGroup, metaclass=_EqualToProcessGroup):
    _bypasses_dispatcher = True

    def __init__(
        self, place: Place, given: BackendOptions, parent: "CarGroup | None" = None
    ) -> None:
        _torch_distributed.construct_group(self, place.store, place.rank, place.size)
        if parent is None:
            backends, self.bound_device_id = _torch_distributed.take_over_set_up(place)
            self._foreign = {kind: name for kind, name in backends.items() if name != NAME}
        else:
            self._foreign, self.bound_device_id = parent._foreign, parent.bound_device_id
        self._open(place, given)
        self._fallback.group.bound_device_id = self.bound_device_id
        # The methods that this class does not override go to those.
        _torch_distributed.give_backends(self, self._fallback.backends)
        self._warn_of_ignored_backends()

    def get_group_store(self) -> dist.Store:
        return self._place.store

    _allgather_base = Collectives.all_gather_single
    allgather_into_tensor_coalesced = Collectives.all_gather_single_coalesced
    _reduce_scatter_base = Collectives.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Collectives.reduce_scatter_single_coalesced
    alltoall_base = Collectives.all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._begin_block()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._end_block()

    def split_group(  # type: ignore[override]
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "CarGroup | None":
        name = group_name or f"{self._place.name}:split:{ranks}"
        # Torch's name differs between ranks that have been in different numbers of groups.
        store = dist.PrefixStore(f"split:{ranks}/", self._place.store)
        place = self._place.split(store, ranks, timeout or self._place.timeout, name)
        if place is None:
            return None
        part = CarGroup(place, options_for(opts, self._given, place.timeout), parent=self)
        _torch_distributed.name_group(part, name, group_desc or f"{self.group_desc}:split")
        return part

    def _bound_device(self) -> torch.device | None:
        return self.bound_device_id

    def _detour(self, name: str, args: Sequence[Any], ours: Callable[[], Any]) -> Any:
        tensors = tensors_in(args)
        device = tensors[0].device if tensors else args[-1].device
        plain = functools.partial(getattr(self._fallback.group, name), *args)
        if device.type in self._foreign:
            return plain()
        return _torch_modes.shown_to_modes(plain, ours) if _torch_modes.dispatch_modes() else ours()

    def _message(self, name: str, tensors: Sequence[Tensor], peer: int, tag: int) -> Any:
        """Such a torch announces a batch only to its own class. Gloo needs no batches."""
        if self._block is not None and self._block.batch is None:
            return super()._message(name, tensors, peer, tag)
        batch = _torch_distributed.message_batch() if tensors[0].is_cuda else None
        # A block of another batch is left only if that call has raised.
        if self._block is None or self._block.batch != batch:
            self._block = None if batch is None else Block(self._fallback.group, batch)
        work = super()._message(name, tensors, peer, tag)
        if self._block is None:
            return work
        return self._end_block() if self._block.is_full() else None

    def _warn_of_ignored_backends(self) -> None:
        for kind, name in self._foreign.items():
            if name != _FALLBACKS.get(kind):
                warn_once(f'"{kind}:{name}" is ignored beside "car", which pairs with gloo or NCCL')
