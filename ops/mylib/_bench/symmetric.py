"""PyTorch's symmetric-memory allreduces."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

ENVIRONMENT = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}

Call = Callable[[], torch.Tensor]


def empty(count: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, bool]:
    """Collective. Also returns whether the memory has multicast."""
    memory = symm_mem.empty(count, dtype=dtype, device=device)
    handle = symm_mem.rendezvous(memory, dist.distributed_c10d._get_default_group())
    return memory, handle.multicast_ptr != 0


def addresses(memory: torch.Tensor) -> list[int]:
    """Of every rank's part of what `empty` has made."""
    starts = symm_mem.rendezvous(memory, dist.distributed_c10d._get_default_group()).buffer_ptrs
    # Torch may have cut the tensor out of a larger allocation.
    return [start + memory.data_ptr() - starts[dist.get_rank()] for start in starts]


def allreduces(x: torch.Tensor, multicast: bool) -> dict[str, Call]:
    group = dist.distributed_c10d._get_default_group().group_name
    ops, out = torch.ops.symm_mem, torch.empty_like(x)
    calls: dict[str, Call] = {
        "one_shot": lambda: ops.one_shot_all_reduce_out(x, "sum", group, out),
        "two_shot_out": lambda: ops.two_shot_all_reduce_out(x, "sum", group, out),
        "two_shot_": lambda: ops.two_shot_all_reduce_(x, "sum", group),
    }
    if multicast:
        calls["multimem_one_shot"] = lambda: ops.multimem_one_shot_all_reduce(x, "sum", group)
        calls["multimem_"] = lambda: ops.multimem_all_reduce_(x, "sum", group)
    return calls


def copying_allreduce(x: torch.Tensor, buffer: torch.Tensor) -> Call:
    """Of an ordinary `x`, which the kernel itself copies to the symmetric `buffer`."""
    group, out = dist.distributed_c10d._get_default_group().group_name, torch.empty_like(x)
    return lambda: torch.ops.symm_mem.one_shot_all_reduce_copy_out(buffer, x, "sum", group, out)


def after_copy(x: torch.Tensor, buffer: torch.Tensor, call: Call) -> Call:
    """Makes a call on `buffer` one on an ordinary `x`."""

    def both() -> torch.Tensor:
        buffer.copy_(x)
        return call()

    return both
