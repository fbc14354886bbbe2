"""The "car" backend of torch.distributed. Importing registers it.

`collectives` turns each of torch's calls into one of `calls`, which takes the route of the
`operators` or of the `fallback`. The `channel` for the tensors' device has a lane, which runs the
calls in order, at once or beside the caller. Torch sees all that as a `backend`, or in older
versions as a `group`.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from mylib import _torch_distributed
from mylib._backend.backend import CarBackend
from mylib._backend.channel import Channel, channel_beside
from mylib._backend.collectives import Collectives
from mylib._backend.group import CarGroup
from mylib._backend.limits import warn_of_blind_tools
from mylib._backend.options import NAME, BackendOptions, options_for
from mylib._backend.place import Place

__all__ = ["BackendOptions", "Channel", "channel_of", "options_of"]


def options_of(group: dist.ProcessGroup, device_type: str) -> BackendOptions | None:
    """None where another backend serves that device type."""
    ours = _serving(group, device_type)
    return None if ours is None or device_type in ours._foreign else ours._settings


def channel_of(group: dist.ProcessGroup, device_type: str) -> Channel:
    """For a group of any backend. Collective the first time."""
    if (ours := _serving(group, device_type)) is not None:
        return ours._channels[device_type]
    return channel_beside(group, device_type)


def _serving(group: dist.ProcessGroup | None, device_type: str) -> Collectives | None:
    if group is None or isinstance(group, CarGroup):
        return group
    backend = _torch_distributed.backend_of(group, device_type)
    return backend if isinstance(backend, CarBackend) else None


def _create(told: Any, pg_options: object) -> CarBackend | CarGroup:
    """`told` is what torch tells the maker of a backend."""
    warn_of_blind_tools()
    place = Place.of(told)
    world = _serving(dist.group.WORLD, "cuda") or _serving(dist.group.WORLD, "cpu")
    options = options_for(pg_options, world._given if world else None, place.timeout)
    return (CarBackend if _torch_distributed.HAS_PYTHON_BACKENDS else CarGroup)(place, options)


class _DeviceTypes(list[str]):
    """Lists CUDA only where there is a GPU, or torch would move tensors there to gather them.

    Torch iterates over this when it makes a group. Asking at import would touch CUDA.
    """

    def __iter__(self) -> Iterator[str]:
        return iter(["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
dist.Backend.backend_capability[NAME] = _DeviceTypes(["cpu", "cuda"])
