"""What all sharded layers share."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mylib import _communicator
from mylib._native import private
from mylib.nn import _layout, _replicas
from mylib.nn._split import Split

live_layers: "weakref.WeakSet[Sharded]" = weakref.WeakSet()
"""A plain parameter does not say that it is a shard. Its layer does."""


class _ToLocal(torch.autograd.Function):
    """As `to_local`, whose gradient has wrong strides if columns are split unevenly. Autograd then
    copies that gradient, which in torch 2.11 gathers it on every rank."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        ctx.spread = tensor.device_mesh, tensor.placements
        ctx.shape, ctx.stride = tensor.shape, tensor.stride()
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        dense = gradient.contiguous()
        return DTensor.from_local(dense, *ctx.spread, shape=ctx.shape, stride=ctx.stride)


class Sharded(nn.Module):
    """A layer of plain tensors has a `Layout` in its state dict. One of DTensors needs none."""

    weight: Tensor

    # A layer that an earlier release has pickled has these values.
    _dtensor_count: int | None = None
    """In a layer of DTensors, how many rows or features this rank keeps."""
    _ranks: tuple[int, ...] = ()

    def __init__(self, split: Split) -> None:
        super().__init__()
        self.group_name = split.group_name
        self._ranks = split.ranks
        self._dtensor_count = None if split.mesh is None else split.count
        self.register_load_state_dict_pre_hook(_check_layout)
        live_layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        live_layers.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 sets its own DTensors in place of the parameters."""
        is_plain = self._dtensor_count is None
        if is_plain and hasattr(value, "device_mesh") and name in self._split_dims():
            _replicas.check_fsdp(self, value.device_mesh)
        super().__setattr__(name, value)

    def _named_members(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _replicas.check_if_ddp_asks(self, Sharded)
        return super()._named_members(*args, **kwargs)

    def _split_dims(self) -> dict[str, int]:
        """The tensors of which each rank keeps a part, with the dimension that is split."""
        raise NotImplementedError

    def _offset(self) -> int:
        raise NotImplementedError

    def _layout(self) -> list[int]:
        raise NotImplementedError

    def _describe(self, layout: list[int]) -> dict[str, Any]:
        raise NotImplementedError

    def _shards(self) -> dict[str, Tensor]:
        found = {name: getattr(self, name) for name in self._split_dims()}
        return {name: shard for name, shard in found.items() if shard is not None}

    def _count(self) -> int:
        """How many rows or features this rank keeps."""
        if self._dtensor_count is None:
            return self.weight.shape[self._split_dims()["weight"]]
        return self._dtensor_count

    def _local(self, tensor: Any) -> Any:
        if self._dtensor_count is None:
            return tensor
        from torch.distributed.tensor import DTensor

        return _ToLocal.apply(tensor) if isinstance(tensor, DTensor) else tensor

    @torch.no_grad()
    def _initialize(self, name: str, fill: Callable[[Tensor], object]) -> None:
        """`fill` gets this rank's whole shard, even where FSDP2 has left it only a part of that."""
        tensor = getattr(self, name)
        if tensor is None or tensor.is_meta:
            return
        if not hasattr(tensor, "device_mesh"):
            fill(tensor)
            return
        local, mesh = tensor.to_local(), tensor.device_mesh
        dim = self._split_dims().get(name)
        shard = local.new_empty(
            [self._count() if each == dim else size for each, size in enumerate(tensor.shape)]
        )
        fill(shard)
        # FSDP2 puts its dimensions of the mesh before ours.
        for mesh_dim in range(mesh.ndim - (self._dtensor_count is not None)):
            if (dim := getattr(tensor.placements[mesh_dim], "dim", None)) is not None:
                chunks = shard.chunk(mesh.size(mesh_dim), dim)[mesh.get_local_rank(mesh_dim) :]
                shard = chunks[0] if chunks else local
        local.copy_(shard.view_as(local))

    def _refuse(self, message: str) -> NoReturn:
        if not self.weight.is_meta:
            private.refuse(_communicator.find(self.group_name, self.weight.device)._handle)
        raise ValueError(message)

    def get_extra_state(self) -> Tensor:
        return _layout.Layout.of(self._layout())

    def set_extra_state(self, state: Tensor) -> None:
        """It was compared before the weight was loaded."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._dtensor_count is not None:
            del destination[f"{prefix}_extra_state"]


def _check_layout(layer: Sharded, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Another rank's shard has the right shape, and would load without a word."""
    key = f"{prefix}_extra_state"
    if layer._dtensor_count is not None:
        if isinstance(state.get(key), Tensor):
            raise RuntimeError(f"{prefix}weight was saved from a layer without dtensor")
        # Torch would miss the key, since the class has extra state. `state` is its own copy.
        state[key] = None
    if (stored := state.get(key)) is None:
        return
    if not isinstance(stored, Tensor) or stored.flatten()[:1].tolist() != [_layout.VERSION]:
        raise RuntimeError(f"{key} is damaged, or from a later release of mylib")
    theirs = layer._describe(stored.flatten().tolist()[1:])
    if theirs != (ours := layer._describe(layer._layout())):
        raise RuntimeError(
            f"{prefix}weight was saved with {theirs}, but this layer has {ours}; "
            "load each rank's own state dict, into a layer that was made in the same way"
        )


def generator_for(offset: int, device: torch.device) -> torch.Generator:
    """Ranks often share a seed, and must not get the same values."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), device="cpu")) + offset)


def check_source(module: Any, kind: type[nn.Module]) -> None:
    if not isinstance(module, kind):
        raise ValueError(f"module must be a torch.nn.{kind.__name__}, not {type(module).__name__}")
    if type(module).forward is not kind.forward:
        raise ValueError(
            f"module has a forward of its own, which a sharded {kind.__name__} would lose"
        )
