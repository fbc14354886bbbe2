"""Error feedback: what a codec drops of a gradient is sent with the next one."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _codec
from mylib._backend import Channel
from mylib._backend.work import Call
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


def _whole_blocks(count: int, ranks: int) -> list[int]:
    """Parts in which the blocks lie where they do in the whole."""
    share = -(-count // (ranks * _codec.BLOCK_ELEMENTS)) * _codec.BLOCK_ELEMENTS
    return [max(0, min(share, count - rank * share)) for rank in range(ranks)]


class Residuals:
    """One for each parameter. They move along when DDP lays its buckets out anew.

    A step with a non-finite gradient is skipped by its optimizer, and its other gradients are often
    far too large. So that step clears all residuals. The host never waits to learn of it.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        device: torch.device,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._scaler = scaler
        # The loss scale that the residuals include. None stands for that of the next step.
        self._scale: Tensor | None = None
        self._overflowed = torch.zeros((), dtype=torch.bool, device=device)
        # The latest bucket of a step whose last one has not come.
        self._latest: int | None = None
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        # With the strides that DDP gives the parameter's gradient in a bucket.
        self._each = {
            name: torch.zeros_like(parameter, dtype=_wide(parameter), requires_grad=False)
            for name, parameter in parameters.items()
        }
        self._buckets: dict[int, tuple[list[str], Tensor]] = {}

    def by_name(self) -> dict[str, Tensor]:
        """At the present loss scale, which is the one that the scaler would save."""
        self._end_step()
        if self._scale is not None:
            self._follow_scale()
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
        self._overflowed.zero_()
        self._scale = None

    def enter(self, bucket: dist.GradBucket) -> Call:
        """Returns the check that must follow the bucket's average."""
        if self._latest is None or bucket.index() <= self._latest:
            self._end_step()
            self._follow_scale()
        gradients, is_last = bucket.buffer(), bucket.is_last()
        self._latest = None if is_last else bucket.index()

        def check() -> None:
            values = gradients.coalesce().values() if gradients.is_sparse else gradients
            if values.numel():
                extremes = torch.stack(torch.aminmax(_real(values)))
                self._overflowed.logical_or_(~extremes.isfinite().all())
            if is_last:
                self._clear_if_overflowed()

        return check

    def _end_step(self) -> None:
        """DDP may leave out the last bucket, if that is unused or the backward has raised."""
        if self._latest is not None:
            self._latest = None
            self._clear_if_overflowed()

    def _clear_if_overflowed(self) -> None:
        for residual in self._storage():
            residual.masked_fill_(self._overflowed, 0)
        self._overflowed.zero_()

    def _follow_scale(self) -> None:
        if self._scaler is None:
            return
        one = torch.ones((), dtype=torch.float32, device=self._overflowed.device)
        before, self._scale = self._scale, self._scaler.scale(one)
        if before is not None:
            growth = (self._scale / before).nan_to_num_(0.0, 0.0)
            for residual in self._storage():
                residual.mul_(growth)

    def _storage(self) -> list[Tensor]:
        """All residuals, in few tensors."""
        flats = [flat for _, flat in self._buckets.values()]
        gathered = {name for names, _ in self._buckets.values() for name in names}
        return flats + [each for name, each in self._each.items() if name not in gathered]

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
        return _real(flat).view(-1)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _wide(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
