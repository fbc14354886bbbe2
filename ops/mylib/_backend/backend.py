"""The backend as a subclass of torch's `Backend`, which c10d's dispatcher calls as it does gloo."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _torch_distributed
from mylib._backend.collectives import Collectives
from mylib._backend.messages import FromAnyRank
from mylib._backend.options import BackendOptions, options_for
from mylib._backend.place import Place
from mylib._backend.wrappers import see_through

_open: set["CarBackend"] = set()
"""Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch 2.14 keeps only the C++ half of a backend alive."""


class CarBackend(Collectives, _torch_distributed.Backend):
    def __init__(self, place: Place, given: BackendOptions) -> None:
        _torch_distributed.Backend.__init__(self, place.rank, place.size)
        see_through(CarBackend)
        self._open(place, given)
        _open.add(self)

    def shutdown(self) -> None:
        _open.discard(self)
        super().shutdown()

    def abort(self) -> None:
        _open.discard(self)
        super().abort()

    @property
    def options(self) -> BackendOptions:
        return self._settings

    @property
    def supports_splitting(self) -> bool:
        return True

    @property
    def supports_coalescing(self) -> bool:
        """Torch then announces each batch of messages, which only NCCL needs."""
        return "cuda" in self._fallback.backends

    def allreduce_sparse(self, tensors: Sequence[Tensor], opts: Any) -> dist.Work:
        return self.allreduce(tensors, opts)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> dist.Work:
        return FromAnyRank(self._fallback.group.recv_anysource(list(tensors), tag))

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = getattr(opts, "timeout", opts)
        gloo = self._fallback.backends["cpu"]
        call = functools.partial(gloo.monitored_barrier, timeout, wait_all_ranks)
        self._channels["cpu"].issue("c10d::monitored_barrier", call, [], [], asynchronous=False)

    def start_coalescing(self) -> None:
        self._begin_block()

    def end_coalescing(self) -> dist.Work:
        return self._end_block()

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "CarBackend | None":
        timeout = _torch_distributed.timeout_in(opts)
        place = self._place.split(store, ranks, timeout, opts.group_name)
        given = options_for(None if opts == self._settings else opts, self._given, timeout)
        return None if place is None else CarBackend(place, given)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Torch asks this of the ranks outside a new group, whose members need nothing of them."""

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        if device is not None and device.type == "cuda":
            self._channels["cuda"].serves(device)

    def _bound_device(self) -> torch.device | None:
        return self.bound_device_id  # type: ignore[attr-defined]
