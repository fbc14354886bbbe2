"""The settings of a "car" process group."""

import dataclasses
from datetime import timedelta
from typing import Any

from mylib import _codec, _init

_TRANSPORTS = ("auto", "p2p", "host", "nccl")
_LONGEST = timedelta(days=200)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """For `pg_options`. A new group that is given none takes those of the world.

    Args:
        codec: For every sum and average of floating tensors, in allreduce and reduce-scatter.
        timeout: The longest wait for a peer, in seconds. Default: the group's own.
        deterministic, max_bytes, transport: As in `mylib.init`. The last two are for GPUs.
    """

    codec: str = "none"
    timeout: float | timedelta | None = None
    deterministic: bool = False
    max_bytes: int | None = None
    transport: str = "auto"

    def __post_init__(self) -> None:
        if self.codec != "none":
            _codec.check_codec(self.codec)
        _init.settings_of(self.timeout, self.max_bytes, self.deterministic, self.transport)
        if self.transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, not {self.transport!r}")

    @property
    def _timeout(self) -> timedelta | None:
        """DeviceMesh reads this of any backend's options."""
        if self.timeout is None:
            return None
        if isinstance(self.timeout, timedelta):
            return min(self.timeout, _LONGEST)
        return timedelta(seconds=min(self.timeout, _LONGEST.total_seconds()))

    def _for_init(self, device_type: str) -> dict[str, Any]:
        shared = {"timeout": self.timeout, "deterministic": self.deterministic}
        if device_type == "cpu":
            return shared
        return shared | {"max_bytes": self.max_bytes, "transport": self.transport}
