"""Warns once of each debugging tool that the user has switched on, and that this torch cannot apply
to the backend."""

import functools
import os
import warnings

import torch
import torch.distributed as dist

from mylib import _torch_distributed


def warn_of_blind_tools() -> None:
    blind = []
    if not _torch_distributed.RECORDS_ANY_BACKEND and _is_set(
        "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
    ):
        blind.append("the flight recorder")
    if not _torch_distributed.HAS_PYTHON_BACKENDS:
        if _is_set("TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK"):
            blind.append("the check for NaN")
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            blind.append("TORCH_DISTRIBUTED_DEBUG=DETAIL")
    for tool in blind:
        warn_once(f'{tool} does not see the calls of the "car" backend')


@functools.cache
def warn_once(limit: str) -> None:
    warnings.warn(f"{limit}, with torch {torch.__version__}; upgrade torch for that", stacklevel=1)


def _is_set(*variables: str) -> bool:
    return any(os.environ.get(variable, "0") not in ("", "0") for variable in variables)
