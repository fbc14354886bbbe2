"""The "car" backend of torch.distributed. Importing registers it.

A `group` turns each of torch's calls into one of `calls`, and hands that to the `channel` for the
tensor's device. The channel's lane runs it in order, at once or beside the caller.
"""

import torch.distributed as dist

from mylib._backend.channel import Channel, channel_beside
from mylib._backend.group import NAME, CarGroup, create
from mylib._backend.options import BackendOptions

__all__ = ["BackendOptions", "Channel", "channel_of", "options_of"]

dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])


def options_of(group: dist.ProcessGroup) -> BackendOptions | None:
    """None for a group of another backend."""
    return group._settings if isinstance(group, CarGroup) else None


def channel_of(group: dist.ProcessGroup, device_type: str) -> Channel:
    """For a group of any backend. Collective the first time."""
    if isinstance(group, CarGroup):
        return group._channels[device_type]
    return channel_beside(group, device_type)
