"""FSDP2's gradient reduction with a codec."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mylib import _backend, _codec, _torch_distributed
from mylib._backend import calls
from mylib._backend.reduction import reductions

__all__ = ["set_codec"]


def set_codec(model: nn.Module, codec: str) -> None:
    """Has every sharded part of `model` reduce its gradients with `codec`, or with "none".

    Parameters are still gathered exactly. The mesh may have any backend.
    """
    from torch.distributed.fsdp import FSDPModule

    _codec.check_codec(codec)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    sharded: list[Any] = [module for module in modules if isinstance(module, FSDPModule)]
    if not sharded:
        raise ValueError("model has no sharded part; call fully_shard on it first")
    for module in sharded:
        module.set_custom_reduce_scatter(_ReduceScatter(codec))
        if not _torch_distributed.has_replicas(module):
            continue
        if hasattr(module, "set_custom_all_reduce"):
            module.set_custom_all_reduce(_Allreduce(codec))
        else:
            warnings.warn(
                f"with torch {torch.__version__}, the allreduce between replicas takes a codec "
                'only from the options of a "car" group',
                stacklevel=2,
            )


class _Reducer:
    def __init__(self, codec: str) -> None:
        self._reduction = reductions(codec)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def _issue(
        self,
        prepare: Callable[..., Any],
        tensors: list[Tensor],
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool,
    ) -> dist.Work | None:
        """The first of `tensors` is the output."""
        device = tensors[0].device
        how = self._reduction(op, tensors[0])
        if not how.has_operator:
            raise NotImplementedError(f"mylib.fsdp cannot reduce {tensors[0].dtype} with {op}")
        channel = _backend.channel_of(group, device.type)
        channel.require(device, "mylib.fsdp's reduction")
        call = prepare(channel.operators, *tensors, how)
        work = channel.issue("mylib::fsdp", call, tensors[:1], tensors, async_op)
        return work if async_op else None


class _ReduceScatter(_Reducer):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        return self._issue(calls.reduce_scatter, [output_tensor, input_tensor], group, op, async_op)


class _Allreduce(_Reducer):
    def __call__(
        self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        return self._issue(calls.allreduce, [tensor], group, op, async_op)
