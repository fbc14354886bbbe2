"""Chooses the fusions, and keeps the choice in the `VllmConfig`.

vLLM hashes its `additional_config` into the key of its compile cache. So with the choice there, a
cached graph is used only by the fusions, and by the plug-in's source, that made it.
"""

import hashlib
from pathlib import Path
from typing import Any

from vllm import envs

from _mylib_vllm import settings

NORM, LINEAR, EXPERTS = "norm", "linear", "experts"
SMALL_BATCH = 32
"""The most tokens that our GEMM takes."""

_KEY = "mylib"


def choose(config: Any, on_cuda: bool) -> None:
    if not isinstance(config.additional_config, dict):
        if not on_cuda:
            # That platform traces into its own communicator: its cached graphs would bypass ours.
            raise NotImplementedError(
                f"on the CPU, {settings.SWITCH}=1 needs additional_config to be a dict"
            )
        return
    # vLLM chooses again for each copy of its configuration, as for a model within a model.
    if config.additional_config.get(_KEY, {}).get("withdrawn"):
        return
    _record(config, [name for name, why in obstacles(config, on_cuda).items() if not why])
    if LINEAR in chosen(config):
        # Small batches get a graph of their own, so that larger ones keep Inductor's activation.
        compilation = config.compilation_config
        endpoints = {*(compilation.compile_ranges_endpoints or ()), SMALL_BATCH}
        compilation.compile_ranges_endpoints = sorted(endpoints)


def chosen(config: Any) -> list[str]:
    if config is None or not isinstance(config.additional_config, dict):
        return []
    return config.additional_config.get(_KEY, {}).get("fusions", [])


def add(config: Any, name: str) -> None:
    """For a fusion that only the loaded model allows. Nothing has been compiled by then."""
    _record(config, [*chosen(config), name])


def withdraw(config: Any) -> None:
    """For a group that runs without mylib after all. Nothing has been compiled by then."""
    if chosen(config):
        _record(config, [], withdrawn=True)


def obstacles(config: Any, on_cuda: bool) -> dict[str, str]:
    """For each fusion, why it is off, or "" if it is on."""
    given, offload = settings.read(), config.offload_config
    to_all = {
        "on the CPU platform": not on_cuda,
        "without tensor parallelism": config.parallel_config.tensor_parallel_size == 1,
        "with VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "with overlapping microbatches": config.parallel_config.use_ubatching,
        "unless additional_config is a dict": not isinstance(config.additional_config, dict),
    }
    # Offloading writes weights while a step runs, and our GEMM reads its weight early.
    moves_weights = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    to_each = {
        NORM: {f"with {settings.FUSE}=0": not given.fuse} | to_all,
        LINEAR: {f"without {settings.LINEAR}=1": not given.linear}
        | to_all
        | {"with offloaded weights": moves_weights, "with LoRA": config.lora_config is not None},
    }
    return {name: next(filter(each.get, each), "") for name, each in to_each.items()}


def digest_of_sources() -> str:
    packages = Path(__file__).parents[1]
    files = sorted([*packages.glob("_mylib_vllm/*.py"), *packages.glob("mylib/compiler/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _record(config: Any, names: list[str], withdrawn: bool = False) -> None:
    choice = {"fusions": names, "withdrawn": withdrawn, "source": digest_of_sources()}
    config.additional_config = config.additional_config | {_KEY: choice}
