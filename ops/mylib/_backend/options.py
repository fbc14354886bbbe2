"""The settings of a "car" process group."""

import dataclasses
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mylib import _codec, _init, _torch_distributed

NAME = "car"
_TRANSPORTS = ("auto", "p2p", "host", "nccl")
_LONGEST = timedelta(days=200)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendOptions(_torch_distributed.Options):
    """For `pg_options`. A new group that is given none takes those of the world.

    Args:
        codec: For every sum and average of floating tensors, in allreduce and reduce-scatter.
        timeout: The longest wait for a peer, in seconds. Default: the group's own.
        deterministic, max_bytes, transport, max_blocks, nccl_window: As in `mylib.init`. The last
            four are for GPUs.
    """

    codec: str = "none"
    timeout: float | timedelta | None = None
    deterministic: bool = False
    max_bytes: int | None = None
    transport: str = "auto"
    max_blocks: int | None = None
    nccl_window: bool | None = None

    def __post_init__(self) -> None:
        _torch_distributed.Options.__init__(self, NAME)
        _codec.check_codec(self.codec)
        _init.settings_of(**self._for_init("cuda"))
        if self.transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, not {self.transport!r}")

    def __copy__(self) -> "BackendOptions":
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BackendOptions":
        return dataclasses.replace(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return BackendOptions, (), dataclasses.asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older releases pickled the fields alone, so that `__init__` has not run for theirs."""
        BackendOptions.__init__(self, **state)

    @property  # type: ignore[misc]
    def _timeout(self) -> timedelta | None:  # type: ignore[override]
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
        return shared | {
            name: getattr(self, name)
            for name in ("max_bytes", "transport", "max_blocks", "nccl_window")
        }


def options_for(
    pg_options: object, parents: BackendOptions | None, timeout: timedelta
) -> BackendOptions:
    """The options of a new group that was given `pg_options` and `timeout`.

    Those of another backend count as none, since a group may have several backends.
    """
    if isinstance(pg_options, BackendOptions):
        return pg_options
    if pg_options is not None and not isinstance(pg_options, _torch_distributed.Options):
        raise ValueError(f"pg_options must be a mylib.BackendOptions, not {pg_options!r}")
    if parents is None:
        return BackendOptions()
    is_default = timeout == dist.default_pg_timeout
    return parents if is_default else dataclasses.replace(parents, timeout=None)
