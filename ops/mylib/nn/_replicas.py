"""Refuses data parallelism over ranks that hold different shards, which it takes for replicas."""

import inspect
import weakref
import zlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from mylib.nn._sharded import Sharded

_DDP_INIT = inspect.unwrap(DistributedDataParallel.__init__).__code__
_FRAMES_TO_DDP = 7
_checked: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def check_if_ddp_asks(kind: type["Sharded"]) -> None:
    """DDP has no hook for the modules that it wraps. But it asks each for its parameters before it
    overwrites them with rank 0's, and its arguments are then on the stack."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_DDP):
        if frame is None:
            return
        if frame.f_code is _DDP_INIT:
            _check_ddp(frame.f_locals, kind)
            return
        frame = frame.f_back


def _check_ddp(arguments: dict[str, Any], kind: type["Sharded"]) -> None:
    """Collective over DDP's group."""
    ddp = arguments["self"]
    if ddp in _checked:
        return
    _checked.add(ddp)
    layers = {
        name: layer
        for name, layer in arguments["module"].named_modules()
        if isinstance(layer, kind) and _is_synchronized(name, layer, arguments)
    }
    if not layers:
        return
    digests = [zlib.crc32(repr(layer._layout()).encode()) for layer in layers.values()]
    own = torch.tensor(digests, device=next(iter(layers.values())).weight.device)
    everyones = [torch.empty_like(own) for _ in range(ddp.process_group.size())]
    dist.all_gather(everyones, own, ddp.process_group)
    differs = (torch.stack(everyones) != own).any(dim=0).tolist()
    if any(differs):
        name = list(layers)[differs.index(True)]
        raise ValueError(
            f"DistributedDataParallel would mix up the shards of {name!r}, which differ between "
            "its ranks; give it a process_group of ranks that hold the same shard, or wrap only "
            "the model's other parts"
        )


def _is_synchronized(prefix: str, layer: "Sharded", arguments: dict[str, Any]) -> bool:
    """Whether DDP would broadcast or average a shard of the layer."""
    ignored = arguments["self"].parameters_to_ignore
    sends_buffers = (
        arguments["broadcast_buffers"] in (None, True)
        or arguments.get("forward_sync_buffers") is not None
    )
    return any(
        (arguments["init_sync"] or shard.requires_grad)
        if isinstance(shard, nn.Parameter)
        else sends_buffers
        for name, shard in layer._shards().items()
        if f"{prefix}.{name}".removeprefix(".") not in ignored
    )


def check_fsdp(layer: "Sharded", mesh: DeviceMesh) -> None:
    """`mesh` is the one over which a plain layer's parameter is being sharded once more."""
    if len(set(mesh.mesh.flatten().tolist()).intersection(layer._ranks)) > 1:
        raise ValueError(
            f"the ranks of this mesh hold different shards of a {type(layer).__name__}, and would "
            'mix them up; make it with dtensor=mesh["tp"], and pass mesh["dp"] to fully_shard'
        )
