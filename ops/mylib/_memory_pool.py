"""Memory pools of torch's caching allocator, whose tensors peers read in place."""

import functools
import numbers
import weakref
from typing import Any

import torch

from mylib import _torch_modes, _torch_private
from mylib._native import private

# Torch keeps tensors of up to 1 MiB in small segments, and those of up to 10 MiB in large ones.
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * 2**20, 20 * 2**20
_MOST_BYTES = 2**62

# Torch calls an allocator while any of its segments lives, but may hold no reference to it.
_allocator = functools.cache(_torch_private.cuda_allocator)


def make(handle: int, device: torch.device, nbytes: Any) -> torch.cuda.MemPool:
    """Collective, on the communicator of `handle`."""
    try:
        _check(device, nbytes)
    except ValueError:
        private.refuse(handle)
        raise
    size = _SMALL_SEGMENT + -(-int(nbytes) // _LARGE_SEGMENT) * _LARGE_SEGMENT
    number, allocate, free = private.open_pool(handle, size)
    try:
        with torch.cuda.device(device):
            pool = torch.cuda.MemPool(_allocator(allocate, free))
    except BaseException:
        private.close_pool(number)
        raise
    # The pool may be collected while a function is traced, which must not record the closing.
    finalizer = weakref.finalize(pool, _torch_modes.run_without_modes, private.close_pool, number)
    finalizer.atexit = False
    return pool


def _check(device: torch.device, nbytes: Any) -> None:
    if not isinstance(nbytes, numbers.Integral) or not 1 <= int(nbytes) <= _MOST_BYTES:
        raise ValueError(f"nbytes must be a whole number from 1 to 2**62, not {nbytes!r}")
    if device.type != "cuda":
        raise ValueError("memory_pool needs a CUDA communicator; on the CPU, use empty()")
