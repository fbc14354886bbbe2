"""The mylib communicator of an engine's group, and which of that group's calls it takes."""

import bisect
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

import mylib
from _mylib_engines.reporter import Reporter
from _mylib_engines.settings import Settings

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_SUMMABLE = (*_FLOATS, torch.int32, torch.int64)
_MOST_BYTES = 2**40
# Called without an overload, it skips its autograd kernel. In place, it allocates nothing.
_allreduce_ = torch.ops.mylib.car_allreduce_


@dataclasses.dataclass(frozen=True)
class Request:
    """What an engine asks of a carrier. All ranks of the group must ask the same."""

    settings: Settings
    activations: torch.dtype | None
    """The model's dtype, if it is known. A sum in another is of counts or variances."""
    deterministic: bool
    timeout: timedelta
    normalizes: bool


class Carrier:
    """Its answers depend only on what all ranks share, so all take a call or all leave it."""

    def __init__(
        self,
        car: mylib.Communicator,
        alone: mylib.Communicator | None,
        request: Request,
        logger: logging.Logger,
        is_crowded: bool,
    ) -> None:
        """`alone` has only this rank, and normalizes what the engine has summed."""
        self.car, self._alone, self._logger, self._is_crowded = car, alone, logger, is_crowded
        self._nothing = torch.empty(0, device=car.device)
        self._given, self._deterministic = request.settings, request.deterministic
        self._encoded = _FLOATS if request.activations is None else (request.activations,)
        self._warn_once = functools.cache(logger.warning)
        self._on_our_kernels = functools.lru_cache(maxsize=4096)(
            lambda size: self._plan(size).route == "custom"
        )
        self._reporter = Reporter(car, logger)
        self._is_asleep = False

    def codec_for_sum(self, count: int, dtype: torch.dtype) -> str | None:
        """Returns None if a sum of `count` elements is the engine's."""
        if self._is_asleep:
            return None
        if dtype not in _SUMMABLE:
            self._warn_once("mylib leaves sums of %s to the engine", dtype)
            return None
        size, codec = count * dtype.itemsize, self._given.codec
        if codec != "none" and dtype in self._encoded and size >= self._given.codec_min_bytes:
            return codec
        return "none" if self._deterministic or self.takes(size) else None

    def takes(self, size: int) -> bool:
        """Whether a plain call is ours, where `size` counts the bytes of the whole tensor."""
        limit = self._given.max_bytes
        fits = not self._is_asleep and (limit is None or size <= limit)
        return fits and self._on_our_kernels(size)

    def call(self, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Runs one of mylib's operators in this group."""
        if self._is_crowded:
            # The grids of waiting ranks could leave a late one's GEMM no room. An empty call waits
            # for all ranks with one block.
            _allreduce_(self._nothing, group_name=self.car.name)
        return operator(*args, **options, group_name=self.car.name)

    def end_step(self) -> None:
        """Makes an empty call, which fails if any rank has failed.

        Otherwise a late rank could finish the call that its peers gave up on, and then get their
        NaN through the engine's own gather of the logits.
        """
        self.call(_allreduce_, self._nothing)

    def normalize(
        self,
        fused: Callable[..., Any],
        part: Tensor,
        *args: Any,
        their_sum: Callable[[Tensor], Tensor],
        **options: Any,
    ) -> Any:
        """Runs one of mylib's fused norms. If the sum is the engine's, it only normalizes that."""
        if (codec := self.codec_for_sum(part.numel(), part.dtype)) is None:
            assert self._alone is not None
            return fused(their_sum(part), *args, **options, group_name=self._alone.name)
        return self.call(fused, part, *args, **options, codec=codec)

    def suspend(self) -> None:
        self._reporter.stop()
        for each in filter(None, (self.car, self._alone)):
            each.suspend()

    def sleep(self) -> None:
        """Suspends while the engine's own communicator stays up, and leaves all calls to that."""
        self.suspend()
        self._is_asleep = True

    def resume(self) -> None:
        for each in filter(None, (self.car, self._alone)):
            each.resume()
        self._is_asleep = False
        self._reporter.stop()
        self._reporter = Reporter(self.car, self._logger)

    def close(self) -> None:
        self._reporter.stop()
        with self._alone or contextlib.nullcontext():
            self.car.close()

    def why_idle(self) -> str:
        """Why it would take no call at all, or "" if it would take some."""
        if self._given.codec != "none" or self._deterministic or self.takes(1):
            return ""
        return "the size limit is 0" if self._given.max_bytes == 0 else self._plan(1).reason

    def shares(self, calls: str) -> tuple[list[str], list[str]]:
        """Phrases for the log that say which of `calls` are ours, and which the engine's."""
        given, ours, theirs = self._given, [calls], []
        limit = bisect.bisect(range(_MOST_BYTES), False, lo=1, key=lambda n: not self.takes(n))
        if limit < _MOST_BYTES:
            ours[0] += f" of up to {limit - 1} bytes"
            theirs.append("larger ones, for its NCCL and multicast kernels")
        if given.codec != "none":
            ours.append(f"sums of activations from {given.codec_min_bytes} bytes, in {given.codec}")
        if self._deterministic:
            ours.append("all other sums, in rank order")
        return ours, theirs

    def _plan(self, size: int) -> mylib.Plan:
        element = torch.empty(1, dtype=torch.float16, device=self.car.device)
        return self.car.explain(element.expand((size + 1) // 2))
