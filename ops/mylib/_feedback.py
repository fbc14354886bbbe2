"""Error feedback: what a codec drops of a gradient is sent with the next one."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _codec
from mylib._backend import Channel
from mylib._native import public


def average(channel: Channel, gradients: Tensor, residual: Tensor, codec: str) -> None:
    """In place. Afterwards the ranks' mean residual is all that has not been delivered so far.

    An allreduce encodes twice, and does not show the sum between. So this takes its two halves,
    which send the same bytes, and the rank that has a part of the sum keeps that part's error.
    """
    ranks, name = channel.world_size, channel.name
    sizes = _whole_blocks(gradients.numel(), ranks)
    splits = None if sizes[0] == sizes[-1] else sizes
    owed = residual.add_(gradients)
    part = public.car_reducescatter(
        owed, ranks, splits=splits, op="avg", codec=codec, group_name=name
    )
    delivered = public.car_allgather(part, ranks, splits=splits, codec=codec, group_name=name)
    gradients.copy_(delivered)
    second_error = part.sub_(delivered.split(sizes)[channel.rank])
    del delivered
    codes = public.car_encode(owed, codec)
    owed.sub_(public.car_decode(codes, codec, owed.shape, out_dtype=owed.dtype))
    owed.split(sizes)[channel.rank].add_(second_error, alpha=ranks)
    # A step that overflows is skipped by the gradient scaler, and must not spoil the next.
    owed.nan_to_num_(0.0, 0.0, 0.0)


def _whole_blocks(count: int, ranks: int) -> list[int]:
    """Parts in which the blocks lie where they do in the whole."""
    share = -(-count // (ranks * _codec.BLOCK_ELEMENTS)) * _codec.BLOCK_ELEMENTS
    return [max(0, min(share, count - rank * share)) for rank in range(ranks)]


class Residuals:
    """One for each parameter. They move along when DDP lays its buckets out anew."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        # With the strides that DDP gives the parameter's gradient in a bucket.
        self._each = {
            name: torch.zeros_like(parameter, dtype=_wide(parameter), requires_grad=False)
            for name, parameter in parameters.items()
        }
        self._buckets: dict[int, tuple[list[str], Tensor]] = {}

    def by_name(self) -> dict[str, Tensor]:
        return dict(self._each)

    def load(self, saved: Mapping[str, Any]) -> None:
        if strays := saved.keys() ^ self._each.keys():
            raise ValueError(f"state_dict and the model differ in the residuals {sorted(strays)}")
        for name, residual in self._each.items():
            if not isinstance(saved[name], Tensor) or saved[name].shape != residual.shape:
                raise ValueError(
                    f"state_dict's residual {name!r} must be a tensor of {list(residual.shape)}"
                )
        for name, residual in self._each.items():
            residual.copy_(saved[name].detach())

    def of_bucket(self, bucket: dist.GradBucket) -> Tensor:
        """Flat and real, as the bucket's buffer is."""
        try:
            names = [self._names[id(parameter)] for parameter in bucket.parameters()]
        except KeyError:
            raise ValueError("state is the CodecState of another model") from None
        known, flat = self._buckets.get(bucket.index(), (None, None))
        if flat is None or known != names:
            flat = self._gather(names)
            if flat.numel() != bucket.buffer().numel():
                raise NotImplementedError("error feedback needs buckets without padding")
            self._buckets = {
                index: kept
                for index, kept in self._buckets.items()
                if set(kept[0]).isdisjoint(names)
            } | {bucket.index(): (names, flat)}
        return flat

    def _gather(self, names: list[str]) -> Tensor:
        residuals = [self._each[name] for name in names]
        sizes = [residual.numel() for residual in residuals]
        flat = residuals[0].new_empty(sum(sizes))
        for name, old, place in zip(names, residuals, flat.split(sizes), strict=True):
            self._each[name] = place.as_strided(old.shape, old.stride()).copy_(old)
        return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _wide(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
