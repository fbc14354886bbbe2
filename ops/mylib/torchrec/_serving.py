"""Chooses the shardings of a sharded module that get our exchanges, and puts those in place."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from mylib._codec import CODECS
from mylib._communicator import Communicator, names
from mylib._init import init
from mylib._torch_distributed import timeout_of
from mylib.torchrec._indices import input_dist_of, tables_of

# Other kernels may take indices beyond their tables' rows.
_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")


@dataclasses.dataclass(frozen=True)
class Codecs:
    forward: str
    backward: str

    @staticmethod
    def checked(codec: str, grad_codec: str, torchrec_codecs: object) -> "Codecs":
        for argument, name in [("codec", codec), ("grad_codec", grad_codec)]:
            if name not in CODECS:
                raise ValueError(f"{argument} must be one of {', '.join(CODECS)}, not {name!r}")
            if torchrec_codecs and name != "none":
                raise ValueError(f"pass either {argument} or qcomm_codecs_registry, and not both")
        return Codecs(codec, grad_codec)


def serve(
    module: Any, shardings: Iterable[Any], served: Mapping[str, Callable[..., Any]], codecs: Codecs
) -> None:
    """Collective. `served` has our output distribution for each class of sharding, by name."""
    for place, sharding in enumerate(shardings):
        kind = type(sharding).__name__
        # A replicated table has no exchange of its own.
        if kind.startswith("Dp"):
            continue
        if not (why := _obstacle(module, sharding, served)):
            try:
                # The indices of the next batch travel on another stream, beside the sums.
                for_indices, for_sums = (
                    _communicator(sharding._pg, module._device, role) for role in ("in", "out")
                )
            except (RuntimeError, ValueError) as error:
                why = f"mylib.init failed: {error}"
        if why:
            warnings.warn(f"{kind} keeps TorchRec's exchanges, since {why}", stacklevel=3)
            continue
        sharding.create_input_dist = functools.partial(
            input_dist_of, sharding, sharding.create_input_dist, for_indices
        )
        theirs = module._output_dists[place]
        module._output_dists[place] = served[kind](sharding, theirs, for_sums, codecs)


def _obstacle(module: Any, sharding: Any, served: Mapping[str, object]) -> str:
    if type(sharding).__name__ not in served:
        return "mylib serves only table-wise, column-wise and row-wise plans"
    if module._device is None or module._device.type not in ("cpu", "cuda"):
        return f"its device is {module._device}"
    if sharding.qcomm_codecs_registry:
        return "it has TorchRec's own codecs"
    for table in (table for tables in tables_of(sharding) for table in tables):
        if table.compute_kernel.value not in _KERNELS:
            return f"table {table.name} has neither a dense nor a fused kernel"
        if table.use_virtual_table or table.num_embeddings_post_pruning is not None:
            return f"table {table.name} is virtual or pruned"
    return ""


def _communicator(group: dist.ProcessGroup, device: torch.device, role: str) -> Communicator:
    """All modules on one group share it."""
    name = f"torchrec {group.group_name} {role}"
    if (found := names.get((name, device.type))) is not None:
        if found._group is not None and found._group() is group:
            return found
        # A group that has been destroyed had the same name.
        found.close()
    return init(group, device=device, name=name, timeout=timeout_of(group, device.type))
