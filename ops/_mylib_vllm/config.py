"""What the communicator needs of a `VllmConfig`. vLLM may apply each of these more than once."""

from typing import Any

from vllm import envs
from vllm.logger import init_logger

from _mylib_vllm import settings

# Only loggers below "vllm" reach vLLM's log.
logger = init_logger("vllm.mylib")

_VLLM_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_OUR_WORKER = "_mylib_vllm.worker.MylibWorker"


def refuse_elastic_groups(config: Any) -> None:
    """Their stateless groups assert that the platform's communicator is vLLM's very class."""
    if config.parallel_config.enable_elastic_ep:
        raise NotImplementedError(
            f"mylib does not support --enable-elastic-ep; drop that, or unset {settings.SWITCH}"
        )


def separate_compile_cache(config: Any) -> None:
    """For a platform that traces into its own communicator: its cached graphs would bypass ours."""
    if isinstance(config.additional_config, dict):
        config.additional_config = config.additional_config | {"mylib": True}
    else:
        raise NotImplementedError(
            f"on the CPU, {settings.SWITCH}=1 needs additional_config to be a dict"
        )


def keep_allreduces_unfused(config: Any) -> None:
    passes = config.compilation_config.pass_config
    if passes.fuse_allreduce_rms is None:
        passes.fuse_allreduce_rms = False
    elif passes.fuse_allreduce_rms:
        logger.warning_once(
            "fuse_allreduce_rms is on, so the allreduces that it fuses go to FlashInfer, not mylib"
        )


def check_each_step(config: Any) -> None:
    parallel = config.parallel_config
    # vLLM only logs the error of an earlier stage, whose NaN has by then gone on to the next.
    if parallel.pipeline_parallel_size > 1 and not envs.VLLM_RAISE_ON_LOGIT_NANS:
        raise ValueError(
            "with pipeline parallelism, a failed mylib call is seen only as NaN in the logits; "
            f"set VLLM_RAISE_ON_LOGIT_NANS=1, or unset {settings.SWITCH}"
        )
    if parallel.worker_cls == _VLLM_WORKER:
        parallel.worker_cls = _OUR_WORKER
    elif parallel.worker_cls != _OUR_WORKER:
        logger.warning_once(
            "With the worker %s, a failed mylib call raises only at a later eager one, and tokens "
            "sampled from NaN may be sent until then. Set VLLM_RAISE_ON_LOGIT_NANS=1.",
            parallel.worker_cls,
        )
