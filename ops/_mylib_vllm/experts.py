"""Lets our allreduce add up the outputs of vLLM's Triton experts.

vLLM runs a whole layer of experts inside one operator, whose last steps are that sum and a copy of
it. While `deferring_sum` lasts, an adapted layer leaves both out, and hands over the sum's terms.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_tp_group

from _mylib_vllm import fusions
from _mylib_vllm.config import logger

# With these classes, nothing changes the sum between the experts and the operator's result. A
# subclass might, so they are compared by name.
_RUNNER, _EXPERTS, _FINALIZER = "MoERunner", "TritonExperts", "MoEPrepareAndFinalizeNoDPEPModular"
_METHODS = ("UnquantizedFusedMoEMethod", "Fp8MoEMethod")


@dataclasses.dataclass
class _State:
    routings: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    """Captured graphs read these, even after vLLM has replaced a layer's kernel."""
    is_deferring: bool = False
    terms: tuple[Tensor, Tensor, Tensor] | None = None


_state = _State()


def adapt(config: Any) -> None:
    """Collective. Adapts all layers of experts on all ranks of the group, or none."""
    layers = config.compilation_config.static_forward_context.values()
    if not (runners := [layer for layer in layers if hasattr(layer, "routed_experts")]):
        return
    kernels, group = list(map(_plain_kernel_of, runners)), get_tp_group()
    are_plain = [False] * group.world_size
    dist.all_gather_object(are_plain, None not in kernels, group=group.cpu_group)
    if not all(are_plain):
        logger.info_once("mylib leaves the sum of the experts' outputs to these kernels of vLLM's")
        return
    fusions.add(config, fusions.EXPERTS)
    logger.info_once("mylib's compiled norms also add up the experts' outputs")
    choices = max(runner.moe_config.experts_per_token for runner in runners)
    count = choices * config.scheduler_config.max_num_batched_tokens
    rows = torch.arange(count, dtype=torch.int32, device=group.device)
    # The experts' GEMM has already applied the router's weights.
    _state.routings.append((rows, torch.ones_like(rows, dtype=torch.float32)))
    for kernel in kernels:
        experts, finalizer = kernel.fused_experts, kernel.prepare_finalize
        experts.moe_sum = functools.partial(_sum, experts.moe_sum, _state.routings[-1])
        finalizer.finalize = functools.partial(_finalize, finalizer.finalize)


@contextlib.contextmanager
def deferring_sum(wanted: bool) -> Iterator[Callable[[], tuple[Tensor, Tensor, Tensor] | None]]:
    """Yields a function that returns the first three arguments of car_moe_allreduce, or None if the
    layer has made the sum itself. The first is in vLLM's workspace, until the next such layer."""
    _state.is_deferring = wanted
    try:
        yield lambda: _state.terms
    finally:
        _state.is_deferring, _state.terms = False, None


def _plain_kernel_of(runner: Any) -> Any:
    method, parallel = runner.routed_experts.quant_method, runner.moe_config
    kernel = getattr(method, "moe_kernel", None)
    is_plain = (
        type(runner).__name__ == _RUNNER
        and type(method).__name__ in _METHODS
        and kernel is not None
        and type(kernel.fused_experts).__name__ == _EXPERTS
        and type(kernel.prepare_finalize).__name__ == _FINALIZER
        and (parallel.dp_size, parallel.pcp_size, parallel.is_sequence_parallel) == (1, 1, False)
    )
    return kernel if is_plain else None


def _sum(
    theirs: Callable[..., None],
    routing: tuple[Tensor, Tensor],
    terms: Tensor,
    output: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> None:
    shape = terms.shape[:2]
    # With a map, the terms of other ranks' experts have not been written.
    if _state.is_deferring and expert_map is None and shape.numel() <= len(routing[0]):
        rows, weights = (each[: shape.numel()].view(shape) for each in routing)
        _state.terms = terms.flatten(0, 1), rows, weights
    else:
        theirs(terms, output, *([] if topk_ids is None else [topk_ids, expert_map]))


def _finalize(theirs: Callable[..., None], *args: Any, **options: Any) -> None:
    if _state.terms is None:
        theirs(*args, **options)
