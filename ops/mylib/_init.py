"""From the arguments of `mylib.init` to a communicator."""

import dataclasses
import numbers
import operator
import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mylib import _torch_private, _tuning
from mylib._communicator import Communicator, names, names_lock
from mylib._native import private
from mylib._store import StoreBridge

_DEFAULT_TIMEOUT = 600.0


@dataclasses.dataclass(frozen=True)
class _Membership:
    bridge: StoreBridge
    rank: int
    world_size: int
    own_name: str | None
    is_world: bool = False
    group: dist.ProcessGroup | None = None


def init(
    group: dist.ProcessGroup | None = None,
    *,
    device: torch.device | str | int | None = None,
    timeout: float | timedelta | None = None,
    max_bytes: int | None = None,
    deterministic: bool = False,
    transport: str = "auto",
    name: str | None = None,
    store: dist.Store | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    tuning: str | os.PathLike[str] | _tuning.Tuning | None = None,
    max_blocks: int | None = None,
    nccl_window: bool | None = None,
) -> Communicator:
    """Collective: sets up a communicator, once for each group and device type.

    Args:
        group: A process group of any backend. Default: the world.
        device: Default: the current CUDA device, else the CPU.
        timeout: The longest wait for a peer, in seconds. Default: 600.
        max_bytes: Messages above it go to NCCL. Default: the tuning file's, else from 8 to
            128 MiB by the GPUs and their number, or none over host memory.
        deterministic: Reduce in rank order on the NCCL route too.
        transport: "auto", "p2p" (peer memory), "host" (pinned host memory) or "nccl".
        name: What operators pass as `group_name`. Default: the group's own name. The world also
            answers to "".
        store, rank, world_size: Set-up over a bare store, with no process group.
        tuning: A file of `python -m mylib tune`, or "" for none. Rank 0 reads it for all. Default:
            MYLIB_TUNING, else ~/.config/mylib/tuning.json if there is one.
        max_blocks: The most multiprocessors that a call holds while it exchanges data, as NCCL's
            max_ctas. Default: up to 64, and NCCL's own choice on its route.
        nccl_window: Pass NCCL's sums through a symmetric window, so that NCCL can use its multicast
            (NVLS) kernels. It needs NCCL 2.29.7. Default: the tuning file's choice, else False.
    """
    if store is None:
        member = _of_group(group, rank, world_size)
    else:
        member = _of_store(group, store, rank, world_size, name)
    settings = timeout, max_bytes, deterministic, transport, max_blocks, nccl_window
    return _set_up(member, name, device, tuning, *settings)


def init_on_own_store(
    store: dist.Store, rank: int, world_size: int, name: str, **settings: Any
) -> Communicator:
    """`init` on a store that nothing else uses, so that the ranks need not agree on `name`."""
    return _set_up(_of_store(None, store, rank, world_size, None), name, **settings)


def _set_up(
    member: _Membership,
    name: str | None,
    device: Any,
    tuning: Any = None,
    timeout: Any = None,
    max_bytes: Any = None,
    deterministic: Any = False,
    transport: Any = "auto",
    max_blocks: Any = None,
    nccl_window: Any = None,
) -> Communicator:
    try:
        place = _device(device)
        tunings = _tunings(tuning, place) if member.rank == 0 else []
        settings = (
            *settings_of(timeout, max_bytes, deterministic, transport, max_blocks, nccl_window),
            *_tuning.flattened(tunings),
        )
        keys = _reserve(member, name, place.type)
    except ValueError as error:
        reason = str(error)
        member.bridge.run(lambda *callbacks: private.decline(*callbacks, member.rank, reason))
        raise
    try:
        handle = member.bridge.run(
            lambda *callbacks: private.open(
                *callbacks, member.rank, member.world_size, place.type, place.index or 0, *settings
            ),
            undo=lambda late: private.close(late, True),
        )
    except BaseException:
        for key in keys:
            del names[key]
        raise
    communicator = Communicator(
        handle, keys[0][0], member.rank, member.world_size, place, member.group
    )
    for key in keys:
        names[key] = communicator
        private.bind(handle, key[0])
    try:
        _warn_if_unused(tunings, communicator)
    except Warning:
        # It has been made an error. The peers then fail in their first call.
        communicator.close()
        raise
    return communicator


def settings_of(
    timeout: Any,
    max_bytes: Any,
    deterministic: Any,
    transport: Any,
    max_blocks: Any,
    nccl_window: Any,
) -> tuple[float, int, bool, str, int, int]:
    """Checks them, and gives them as the library takes them."""
    return (
        _seconds(timeout),
        -1 if max_bytes is None else min(_whole("max_bytes", max_bytes, 0), 2**63 - 1),
        _of_type("deterministic", deterministic, bool),
        _of_type("transport", transport, str),
        -1 if max_blocks is None else min(_whole("max_blocks", max_blocks, 1), 2**31 - 1),
        -1 if nccl_window is None else int(_of_type("nccl_window", nccl_window, bool)),
    )


def _tunings(given: Any, device: torch.device) -> list[_tuning.Tuning]:
    if isinstance(given, _tuning.Tuning):
        return [given]
    path = _tuning.path_for_init(given)
    try:
        found = _tuning.read(path) if path else []
    except ValueError as error:
        raise ValueError(f"the tuning file {error}") from None
    return [tuning for tuning in found if tuning.device == device.type]


def _warn_if_unused(tunings: list[_tuning.Tuning], communicator: Communicator) -> None:
    hardware, known = communicator.hardware, [tuning.hardware for tuning in tunings]
    if known and communicator.world_size > 1 and not {"", hardware}.intersection(known):
        warnings.warn(
            f"the tuning file is ignored, since it is for {' and '.join(map(repr, known))}, and "
            f"this group is {hardware!r}; python -m mylib tune adds this group to it",
            stacklevel=4,
        )


def _of_group(group: Any, rank: int | None, world_size: int | None) -> _Membership:
    if rank is not None or world_size is not None:
        raise ValueError("rank and world_size go with store; a process group knows its own")
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "there is no process group; call torch.distributed.init_process_group first, "
                "or pass store, rank and world_size"
            )
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that this rank is in, not {group!r}")
    return _Membership(
        StoreBridge(_torch_private.store_of(group), "mylib/"),
        group.rank(),
        group.size(),
        _torch_private.name_of(group),
        is_world=group is dist.group.WORLD,
        group=group,
    )


def _of_store(group: Any, store: Any, rank: Any, world_size: Any, name: Any) -> _Membership:
    if group is not None:
        raise ValueError("pass either group or store, not both")
    if rank is None or world_size is None:
        raise ValueError("store needs rank and world_size")
    world_size = _whole("world_size", world_size, 1)
    if world_size >= 2**31 or _whole("rank", rank, 0) >= world_size:
        raise ValueError(f"rank {rank} does not fit world_size {world_size}")
    bridge = StoreBridge(_of_type("store", store, dist.Store), f"mylib/{name or ''}/")
    return _Membership(bridge, operator.index(rank), world_size, own_name="")


def _reserve(member: _Membership, name: str | None, device_type: str) -> list[tuple[str, str]]:
    """Takes the names that the communicator will answer to. The first is its own."""
    own = member.own_name if name is None else _of_type("name", name, str)
    if own is None:
        raise ValueError("name is needed, since the group has none of its own")
    keys = [(own, device_type)]
    default = ("", device_type)
    with names_lock:
        # A world that is given a name answers to "" only until another communicator asks for that.
        holder = names.get(default)
        lent = holder is not None and holder.name not in ("", _world_name())
        wants_default = member.is_world and name is None
        if own != "" and member.is_world and (wants_default or default not in names):
            keys.append(default)
        for key in keys:
            if key in names and not (key == default and lent):
                raise ValueError(
                    f"name {key[0]!r} is in use by another {device_type} communicator; "
                    "close that one, or pass another name"
                )
        names.update(dict.fromkeys(keys))
    return keys


def _world_name() -> str | None:
    world = dist.group.WORLD
    return None if world is None else _torch_private.name_of(world)


def _device(device: Any) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device {device!r} is not valid: {error}") from None
    if place.type == "cpu":
        return torch.device("cpu")
    if place.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA device, not '{place}'")
    if not torch.cuda.is_available():
        raise ValueError(f"device is '{place}', but torch sees no GPU; pass device='cpu'")
    if (place.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is '{place}', but this process sees {count} GPUs")
    torch.cuda.init()
    return torch.device("cuda", torch.cuda.current_device()) if place.index is None else place


def _seconds(timeout: Any) -> float:
    if timeout is None:
        return _DEFAULT_TIMEOUT
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"timeout must be positive, in seconds or a timedelta, not {timeout!r}")
    return float(seconds)


def _whole(argument: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{argument} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _of_type(argument: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{argument} must be a {kind.__name__}, not {value!r}")
    return value
