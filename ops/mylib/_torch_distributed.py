"""Every use of torch's private interfaces that the process-group backend and the hooks make."""

import inspect
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

AllgatherOptions = c10d.AllgatherOptions

# As torch's own collectives do, ours record no gradient and bump no version counter.
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView

is_profiling = torch.autograd._profiler_enabled


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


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


def plain_group(place: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup(place.store, place.group_rank, place.group_size)


def gloo_and_nccl(place: Any, timeout: timedelta | None) -> dict[str, Any]:
    """By device type. NCCL connects at its first call, and only where there is a GPU."""
    member = (place.group_rank, place.group_size)
    api: Any = c10d
    backends = {
        "cpu": api.ProcessGroupGloo(dist.PrefixStore("gloo", place.store), *member, timeout)
    }
    if dist.is_nccl_available() and torch.cuda.is_available():
        options = api.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.global_ranks_in_group = place.global_ranks_in_group
        options.group_name = place.group_id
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
        return group._get_backend(torch.device(device_type)).options._timeout
    except (AttributeError, RuntimeError):
        return None


def start_together(
    group: dist.ProcessGroup, device: torch.device, starts: Sequence[Callable[[], Any]]
) -> list[Any]:
    """Returns the works."""
    if not group._get_backend(device).supports_coalescing:
        return [start() for start in starts]
    group._start_coalescing(device)
    try:
        for start in starts:
            start()
    finally:
        work = group._end_coalescing(device)
    return [work]


def caller_names(method: str) -> bool:
    """Inside `method`: whether Python code has called it, rather than torch's C++."""
    frame = sys._getframe(1).f_back
    return frame is not None and method in frame.f_code.co_names


def message_batch() -> tuple[object, int] | None:
    """If a send or receive comes from `batch_isend_irecv`, that call and its count of them.

    Older versions announce a batch only to groups of torch's own class.
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_BATCH):
        if frame is None:
            break
        if frame.f_code.co_name == "batch_isend_irecv" and "p2p_op_list" in frame.f_locals:
            return frame, len(frame.f_locals["p2p_op_list"])
        frame = frame.f_back
    return None


_FRAMES_TO_BATCH = 8


def has_replicas(module: Any) -> bool:
    """Of a module of FSDP2."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import DDPMeshInfo

    parameters = module._get_fsdp_state()._fsdp_param_group
    return parameters is not None and isinstance(parameters.mesh_info, DDPMeshInfo)
