"""Every use of torch's private interfaces that the process-group backend and the hooks make."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

AllgatherOptions = c10d.AllgatherOptions
Backend = c10d.Backend
Options = c10d.Backend.Options

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
"""Whether Python can subclass `Backend`."""

RECORDS_ANY_BACKEND = hasattr(dist.distributed_c10d, "_maybe_attach_flight_recorder")
"""Whether the flight recorder sees more than torch's own backends."""

# As torch's own collectives do, ours record no gradient and bump no version counter.
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView

is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]

is_profiling = torch.autograd._profiler_enabled


def dense_parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        part
        for tensor in tensors
        for part in ((tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,))
    ]


def work_result(succeeded: bool) -> Any:
    return c10d.WorkResult.SUCCESS if succeeded else c10d.WorkResult.COMM_ERROR


def is_held_by_cpp(work: dist.Work) -> bool:
    """Whether more than this Python object refers to its C++ half. Only for torch 2.11 to 2.13.

    Those have no function for it. A pybind11 object starts with the address of its value, and that
    with a table of virtual functions and the count of references.
    """
    value = ctypes.c_void_p.from_address(id(work) + object.__basicsize__).value
    count_offset = ctypes.sizeof(ctypes.c_void_p)
    return value is not None and ctypes.c_uint32.from_address(value + count_offset).value > 1


def copy_of_options(opts: Any) -> Any:
    """Of one call. They have no copy of their own."""
    copy = type(opts)()
    for name in ("reduceOp", "rootRank", "rootTensor", "timeout", "asyncOp", "config"):
        if (value := getattr(opts, name, None)) is not None:
            setattr(copy, name, value)
    return copy


def timeout_in(options: Any) -> timedelta:
    """The one that torch's C++ has set in a backend's options."""
    field: Any = Options._timeout
    return field.__get__(options)


def let_compiled_code_wait(outputs: Sequence[Tensor], work: dist.Work) -> None:
    """Under `allow_inflight_collective_as_graph_input_ctx`, `wait_tensor` must find the work."""
    if c10d._allow_inflight_collective_as_graph_input():
        for output in outputs:
            c10d._register_work(output, work)


def gpu_in_use() -> torch.device | None:
    """The current one, unless this process has not touched it."""
    if torch.cuda.is_initialized():
        index = torch.cuda.current_device()
        if torch._C._cuda_hasPrimaryContext(index):
            return torch.device("cuda", index)
    return None


def construct_group(group: Any, store: dist.Store, rank: int, size: int) -> None:
    construct: Any = dist.ProcessGroup.__init__
    try:
        construct(group, store, rank, size)
    except TypeError:
        # Older versions cannot give a subclass a store.
        construct(group, rank, size)


def take_over_set_up(place: Any) -> tuple[dict[str, str], torch.device | None]:
    """For a group that replaces the one which torch is making. Returns the backends that were asked
    for by device type, and the `device_id`. Torch tells a backend of neither."""
    making = _frame_of("_new_process_group_helper")
    if making is None:
        return {}, None
    known = making.f_locals
    # The ranks outside the new group are splitting the world's NCCL communicator, which takes all.
    if known["split_from"] and place.size < dist.get_world_size():
        known["split_from"].perform_nocolor_split(dist.group.WORLD.bound_device_id)  # type: ignore[union-attr]
    return known["backend_config"].get_device_backend_map(), known["device_id"]


def name_group(group: Any, name: str, description: str) -> None:
    group._set_group_name(name)
    group._set_group_desc(description)


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    """None if the group has none for that device type."""
    try:
        backend = group._get_backend(torch.device(device_type))
    except RuntimeError:
        return None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return getattr(backend, "wrapped_pg", backend)


def gloo_and_nccl(place: Any, timeout: timedelta | None, max_blocks: int | None) -> dict[str, Any]:
    """By device type. NCCL connects at its first call, and only where there is a GPU."""
    member = (place.rank, place.size)
    api: Any = c10d
    backends = {
        "cpu": api.ProcessGroupGloo(dist.PrefixStore("gloo", place.store), *member, timeout)
    }
    if dist.is_nccl_available() and torch.cuda.is_available():
        options = api.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.global_ranks_in_group = place.global_ranks
        options.group_name = place.name
        if max_blocks is not None:
            options.config.max_ctas = min(max_blocks, 2**31 - 1)
        # Where torch has both, only the lazy one lets two ranks talk without the others.
        nccl = getattr(api, "ProcessGroupNCCLLazy", api.ProcessGroupNCCL)
        backends["cuda"] = nccl(dist.PrefixStore("nccl", place.store), *member, options)
    return backends


def give_backends(group: dist.ProcessGroup, backends: dict[str, Any]) -> None:
    kinds = {"cpu": group.BackendType.GLOO, "cuda": group.BackendType.NCCL}
    for device_type, backend in backends.items():
        group._register_backend(torch.device(device_type), kinds[device_type], backend)
        group._set_default_backend(kinds[device_type])


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta | None:
    try:
        return backend_of(group, device_type).options._timeout
    except (AttributeError, RuntimeError):
        return None


def exchange_together(
    group: dist.ProcessGroup, device: torch.device, starts: Sequence[Callable[[], Any]]
) -> None:
    """Starts NCCL's messages as one batch, and has the current stream wait for them."""
    group._start_coalescing(device)
    try:
        for start in starts:
            start()
    finally:
        work = group._end_coalescing(device)
    if work is not None:
        work.wait()


def caller_names(method: str) -> bool:
    """Inside `method`: whether Python code has called it, rather than torch's C++."""
    frame = sys._getframe(1).f_back
    return frame is not None and method in frame.f_code.co_names


def message_batch() -> tuple[object, int] | None:
    """If a send or receive comes from `batch_isend_irecv`, that call and its count of them.

    Older versions announce a batch only to groups of torch's own class.
    """
    frame = _frame_of("batch_isend_irecv")
    if frame is None or "p2p_op_list" not in frame.f_locals:
        return None
    return frame, len(frame.f_locals["p2p_op_list"])


def _frame_of(function: str) -> FrameType | None:
    """The nearest of the last few callers that has this name."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES_SEARCHED):
        if frame is None or frame.f_code.co_name == function:
            return frame
        frame = frame.f_back
    return None


_FRAMES_SEARCHED = 10


def has_replicas(module: Any) -> bool:
    """Of a module of FSDP2."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import DDPMeshInfo

    parameters = module._get_fsdp_state()._fsdp_param_group
    return parameters is not None and isinstance(parameters.mesh_info, DDPMeshInfo)
