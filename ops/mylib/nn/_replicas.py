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
_REPLICATE = ("torch.distributed._composable.replicate", "_collect_params")
_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def check_if_ddp_asks(layer: "Sharded", kind: type["Sharded"]) -> None:
    """DDP has no hook for the modules that it wraps. But it asks each for its parameters before it
    overwrites them with rank 0's, and its arguments are then on the stack. So are those of its
    composable form, `replicate`."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_DDP):
        if frame is None:
            return
        if frame.f_code is _DDP_INIT:
            _check_ddp(frame.f_locals, kind)
            return
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _REPLICATE:
            _check_replicate(frame.f_locals, layer)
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
    _check_are_replicas(layers, ddp.process_group)
    for name, layer in layers.items():
        if arguments["init_sync"] and hasattr(layer.weight, "placements"):
            raise ValueError(
                f"DistributedDataParallel cannot take the DTensors of {name!r}; use fully_shard, "
                "or make the layer without dtensor"
            )


def _check_replicate(arguments: dict[str, Any], layer: "Sharded") -> None:
    """Collective over the group of `replicate`, which leaves buffers alone."""
    options, ignored = arguments["self"]._init_kwargs, arguments["ignored_params"]
    mesh = options.get("device_mesh")
    group = options.get("process_group") if mesh is None else mesh.get_group()
    shards = layer._shards().items()
    if any(name not in layer._buffers and shard not in ignored for name, shard in shards):
        _check_are_replicas({arguments["prefix"]: layer}, group or dist.group.WORLD)


def _check_are_replicas(layers: dict[str, "Sharded"], group: Any) -> None:
    if not layers:
        return
    differs = _differ(list(layers.values()), group, next(iter(layers.values())).weight.device)
    if any(differs):
        name = list(layers)[differs.index(True)]
        raise ValueError(
            f"DistributedDataParallel would mix up the shards of {name!r}, which differ between "
            "its ranks; give it a process_group of ranks that hold the same shard, or wrap only "
            "the model's other parts"
        )


def _differ(layers: list["Sharded"], group: Any, device: torch.device | str) -> list[bool]:
    """Collective. Says for each layer whether the group's ranks hold different shards of it."""
    checksums = [zlib.crc32(repr(layer._layout()).encode()) for layer in layers]
    own = torch.tensor(checksums, device=device)
    everyones = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyones, own, group)
    return (torch.stack(everyones) != own).any(dim=0).tolist()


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
    if layer in _checked:
        return
    if layer._ranks:
        mixes = len(set(mesh.mesh.flatten().tolist()).intersection(layer._ranks)) > 1
    else:
        # A communicator over a bare store does not know its ranks in the world.
        found = [_differ([layer], group, mesh.device_type)[0] for group in mesh.get_all_groups()]
        mixes = any(found)
    if mixes:
        raise ValueError(
            f"the ranks of this mesh hold different shards of a {type(layer).__name__}, and would "
            'mix them up; make it with dtensor=mesh["tp"], and pass mesh["dp"] to fully_shard'
        )
    _checked.add(layer)
