"""Which part of a new layer this rank keeps, and where."""

import dataclasses
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mylib import _communicator
from mylib._communicator import Communicator

_meshes: weakref.WeakKeyDictionary[Communicator, DeviceMesh] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Split:
    """This rank keeps `count` of `total` rows or features, from `offset` on."""

    total: int
    offset: int
    count: int
    device: torch.device
    group_name: str
    ranks: tuple[int, ...]
    """The communicator's ranks in the world. Empty for one that was set up over a bare store."""
    mesh: DeviceMesh | None
    """None for plain tensors."""

    def distributed(self, local: Tensor, dim: int | None) -> Tensor:
        """`local` is this rank's part along `dim`, or with None is what all ranks keep whole."""
        if self.mesh is None:
            return local
        from torch.distributed.tensor import DTensor, Replicate, Shard

        sizes = [self.total if each == dim else size for each, size in enumerate(local.shape)]
        whole = torch.empty(sizes, device="meta")
        placements = [Replicate() if dim is None else Shard(dim)]
        return DTensor.from_local(
            local, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )


def split_of(
    total: int,
    multiple_of: int,
    group_name: str,
    device: torch.device | str | None,
    dtensor: bool | DeviceMesh,
) -> Split:
    place = torch.get_default_device() if device is None else torch.device(device)
    if place.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"device must be that of a communicator, or meta, not '{place}'")
    mesh = None
    if isinstance(dtensor, DeviceMesh):
        mesh, (group_name, comm) = dtensor, _communicator_of(dtensor, group_name, place)
    elif isinstance(dtensor, bool):
        comm = _communicator_named(group_name, place)
        mesh = _mesh_of(comm) if dtensor else None
    else:
        raise ValueError(f"dtensor must be a bool or a DeviceMesh, not {dtensor!r}")

    bounds = comm.rank, comm.rank + 1
    if mesh is None:
        units = total // multiple_of
        begin, end = (units * rank // comm.world_size * multiple_of for rank in bounds)
    else:
        chunk = -(-total // comm.world_size)
        if chunk % multiple_of:
            raise ValueError(
                f"multiple_of is {multiple_of}, but a DTensor gives {comm.world_size} ranks chunks "
                f"of {chunk} features; pad the layer, or leave dtensor out"
            )
        begin, end = (min(chunk * rank, total) for rank in bounds)
    return Split(total, begin, end - begin, place, group_name, comm._ranks, mesh)


def _communicator_named(name: str, device: torch.device) -> Communicator:
    """A layer on the meta device is split as the GPU's communicator is, or else the CPU's."""
    if device.type == "meta":
        device = torch.device("cuda" if _communicator.names.get((name, "cuda")) else "cpu")
    return _communicator.find(name, device)


def _mesh_of(comm: Communicator) -> DeviceMesh:
    if comm not in _meshes:
        if comm._group is None or (group := comm._group()) is None:
            raise ValueError(
                "dtensor=True needs a communicator that was set up over a process group; "
                "pass a DeviceMesh instead"
            )
        _meshes[comm] = DeviceMesh.from_group(group, comm.device.type)
    return _meshes[comm]


def _communicator_of(mesh: DeviceMesh, name: str, device: torch.device) -> tuple[str, Communicator]:
    """Without a `name`, the default communicator or that of the mesh's group, whichever fits."""
    if mesh.ndim != 1:
        raise ValueError('dtensor must be a mesh of one dimension; pass a slice, as mesh["tp"] is')
    if device.type not in (mesh.device_type, "meta"):
        raise ValueError(f"dtensor is a {mesh.device_type} mesh, but the device is '{device}'")
    group = mesh.get_group()
    ranks = tuple(dist.get_process_group_ranks(group))
    for each in [name] if name else ["", group.group_name]:
        comm = _communicator.names.get((each, mesh.device_type))
        fits = comm is not None and (comm.rank, comm.world_size) == (group.rank(), group.size())
        if comm is not None and fits and comm._ranks in ((), ranks):
            return each, comm
    raise ValueError(
        f"dtensor is a mesh of ranks {list(ranks)}, but group_name {name!r} names no "
        f"{mesh.device_type} communicator of those; call mylib.init(mesh.get_group()) first"
    )
