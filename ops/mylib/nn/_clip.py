"""Gradient clipping that counts shards across their group, and replicas once."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mylib._native import public
from mylib.nn._sharded import live_layers

# Torch's pruning and parametrizations keep a parameter under such a name.
_RENAMING = re.compile(r"^parametrizations\.|\.original$|_orig$")
# A maximum over the ranks may drop a NaN. So a NaN travels as infinity, and infinity as this.
_LARGEST = torch.finfo(torch.float64).max


@dataclasses.dataclass(frozen=True)
class _Spread:
    """The ranks over which a parameter is sharded."""

    device: torch.device
    group_name: str | None
    """That of a plain layer's communicator."""
    mesh: Any
    """That of a DTensor."""
    sharded: tuple[bool, ...]
    """For each dimension of the mesh."""

    def reduce(self, value: Tensor, op: str) -> Tensor:
        if any(self.sharded):
            from torch.distributed.tensor import DTensor, Partial, Replicate

            placements = [Partial(op) if each else Replicate() for each in self.sharded]
            value = DTensor.from_local(value, self.mesh, placements).full_tensor()
        if self.group_name is not None:
            value = public.car_allreduce(value, op=op, group_name=self.group_name)
        return value


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Collective. As torch's, for any mix of plain parameters, shards of them and DTensors.

    Returns the norm that the unsharded model's gradients have, as a plain tensor.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type!r}")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not all(isinstance(parameter, Tensor) for parameter in listed):
        raise ValueError("parameters must be tensors, as model.parameters() gives them")
    if not listed:
        return torch.tensor(0.0)

    # Parameters without a gradient count too, so that all ranks make the same calls.
    by_spread: dict[_Spread, list[Tensor]] = {}
    group_names = _group_names()
    for parameter in listed:
        values = by_spread.setdefault(_spread_of(parameter, group_names), [])
        if parameter.grad is not None:
            values.append(_local_values(parameter.grad, parameter))
    op = "max" if order == math.inf else "sum"
    parts = torch.stack(
        [
            spread.reduce(_contribution(values, order, spread.device), op).to(listed[0].device)
            for spread, values in by_spread.items()
        ]
    )
    total = _restored(parts.max()) if order == math.inf else parts.sum() ** (1 / order)

    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    gradients = [_local(each.grad) for each in listed if each.grad is not None]
    for device in {gradient.device for gradient in gradients}:
        torch._foreach_mul_(
            [each for each in gradients if each.device == device], factor.to(device)
        )
    dtypes = [gradient.dtype.to_real() for gradient in gradients] or [torch.float32]
    return total.to(functools.reduce(torch.promote_types, dtypes))


def _group_names() -> dict[int, str]:
    """For the shards of plain layers, by their id."""
    return {
        id(parameter): layer.group_name
        for layer in live_layers
        if layer._dtensor_count is None
        for name, parameter in layer.named_parameters()
        if _RENAMING.sub("", name) in layer._split_dims()
    }


def _spread_of(parameter: Tensor, group_names: dict[int, str]) -> _Spread:
    sharded = tuple(hasattr(each, "dim") for each in getattr(parameter, "placements", ()))
    mesh = getattr(parameter, "device_mesh", None)
    return _Spread(parameter.device, group_names.get(id(parameter)), mesh, sharded)


def _local(gradient: Any) -> Tensor:
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient


def _local_values(gradient: Any, parameter: Any) -> Tensor:
    """This rank's part of the gradient, sharded as its parameter is."""
    if hasattr(gradient, "placements") and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return gradient.coalesce().values() if gradient.is_sparse else _local(gradient)


def _contribution(values: list[Tensor], order: float, device: torch.device) -> Tensor:
    norm = torch.nn.utils.get_total_norm([each for each in values if each.numel()], order)
    norm = norm.to(device, torch.float64)
    return norm.nan_to_num(math.inf, _LARGEST) if order == math.inf else norm**order


def _restored(largest: Tensor) -> Tensor:
    return largest.nan_to_num(posinf=math.nan).masked_fill(largest == _LARGEST, math.inf)
