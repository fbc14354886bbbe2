"""Chooses the groups of vLLM's that get a carrier, opens it, and says what it carries."""

from typing import Any

import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import CompilationMode

from _mylib_engines.carrier import Carrier, Request
from _mylib_engines.opening import open_carrier
from _mylib_vllm import fusions, settings
from _mylib_vllm.config import deadline, has_our_worker, logger, pool_bytes, why_not_experts
from _mylib_vllm.platform import ON_CUDA

_FUSED = {fusions.NORM: "norms after allreduces", fusions.LINEAR: "linear layers of small batches"}

carriers: dict[str, Carrier] = {}
"""Those that are open, by vLLM's name for their group."""


def open_group(
    group: dist.ProcessGroup, device: torch.device, name: str, config: Any
) -> Carrier | None:
    """Collective. Returns None if the group stays with vLLM."""
    kind = name.partition(":")[0]
    if group.size() == 1 or not (kind == "tp" or _reaches_experts(kind, config)):
        return None
    request = Request(
        settings.read(),
        activations=config and config.model_config and config.model_config.dtype,
        deterministic=bool(envs.VLLM_BATCH_INVARIANT),
        timeout=deadline(config),
        normalizes=kind == "tp" and fusions.NORM in fusions.chosen(config),
    )
    carrier = open_carrier(group, device, f"vllm:{name}", request, logger)
    if carrier is not None:
        carriers[name] = carrier
        if group.rank() == 0:
            logger.info("%s", _summary(name, carrier, config if kind == "tp" else None))
    elif kind == "tp":
        fusions.withdraw(config)
        if group.rank() == 0 and config is not None and _lacks_flashinfers_fusion(config):
            logger.warning(
                "vLLM's own fuse_allreduce_rms stays off too; to have it, unset %s", settings.SWITCH
            )
    return carrier


def _lacks_flashinfers_fusion(config: Any) -> bool:
    return ON_CUDA and not config.compilation_config.pass_config.fuse_allreduce_rms


def _reaches_experts(kind: str, config: Any) -> bool:
    if kind not in ("dp", "ep") or config is None or why_not_experts(config):
        return False
    return kind == "dp" or config.parallel_config.use_sequence_parallel_moe


def _summary(name: str, carrier: Carrier, config: Any) -> str:
    """With `config`, it also speaks of the fusions and of the other groups."""
    ours, theirs = carrier.shares("sums, gathers and scatters")
    if config is not None:
        for fusion, why in fusions.obstacles(config, ON_CUDA).items():
            if fusion in fusions.chosen(config):
                ours.append(_FUSED[fusion] + _limit_of(fusion, config))
            else:
                theirs.append(f"{_FUSED[fusion]}, which mylib does not take {why or 'here'}")
        if (size := pool_bytes(config)) and ON_CUDA:
            ours.append(f"the memory of CUDA graphs, in a pool of {size} bytes")
        if config.parallel_config.is_moe_model and (why := why_not_experts(config)):
            theirs.append(f"the data- and expert-parallel groups, since {why}")
    theirs.append("sends, and groups that mylib does not name")
    return (
        f"mylib carries group {name} ({carrier.car.hardware}): {'; '.join(ours)}. "
        f"vLLM keeps {'; '.join(theirs)}."
    )


def _limit_of(fusion: str, config: Any) -> str:
    compilation = config.compilation_config
    if fusion == fusions.NORM and compilation.mode != CompilationMode.VLLM_COMPILE:
        return ", but without vLLM's compiler only where the model calls a fused function"
    if fusion == fusions.NORM and compilation.pass_config.fuse_allreduce_rms:
        return ", but only those that fuse_allreduce_rms leaves"
    if fusion == fusions.LINEAR and not has_our_worker(config.parallel_config):
        return ", but not with this worker class"
    return ""
