"""What the plug-in needs of a `VllmConfig`. vLLM may apply each of these more than once."""

from datetime import timedelta
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from _mylib_vllm import settings

# Only loggers below "vllm" reach vLLM's log.
logger = init_logger("vllm.mylib")

_VLLM_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_OUR_WORKER = "_mylib_vllm.worker.MylibWorker"
# The ways to reach other ranks' experts that are made of a group's gathers and scatters.
_GATHERING_BACKENDS = ("naive", "allgather_reducescatter")
# The rest of a step's time limit is for the work before the wait, and for the error to get out.
_SHARE_OF_STEP = 0.8


def refuse_elastic_groups(config: Any) -> None:
    """Their stateless groups assert that the platform's communicator is vLLM's very class."""
    if config.parallel_config.enable_elastic_ep:
        raise NotImplementedError(
            f"mylib does not support --enable-elastic-ep; drop that, or unset {settings.SWITCH}"
        )


def keep_flashinfer_out(config: Any) -> None:
    passes = config.compilation_config.pass_config
    # Releases differ in what stands for "not set".
    if not isinstance(passes.fuse_allreduce_rms, bool):
        passes.fuse_allreduce_rms = False
    elif passes.fuse_allreduce_rms:
        logger.warning_once(
            "fuse_allreduce_rms is on, so the allreduces that it fuses go to FlashInfer, not mylib"
        )


def check_each_step(config: Any) -> None:
    """Has the worker look for a failed call before a step's tokens leave it."""
    parallel = config.parallel_config
    if parallel.tensor_parallel_size == 1 and why_not_experts(config):
        return
    if _hides_earlier_stages(parallel):
        variable = "COMPUTE_NANS_IN_LOGITS" if has_our_worker(parallel) else "RAISE_ON_LOGIT_NANS"
        remedy = (
            f"set VLLM_{variable}=1" if hasattr(envs, f"VLLM_{variable}") else "drop --worker-cls"
        )
        raise ValueError(
            "with pipeline parallelism, a failed mylib call is seen only as NaN in the logits; "
            f"{remedy}, or unset {settings.SWITCH}"
        )
    if _bypasses_worker(parallel) and not _raises_on_nan():
        logger.warning_once(
            "vLLM's old Ray executor runs steps past mylib's check, so tokens sampled from NaN may "
            "be sent after a failed call. Unset VLLM_USE_RAY_V2_EXECUTOR_BACKEND."
        )
    if has_our_worker(parallel):
        parallel.worker_cls = _OUR_WORKER
    elif not _raises_on_nan():
        logger.warning_once(
            "With the worker %s, a failed mylib call raises only at a later eager one, and tokens "
            "sampled from NaN may be sent until then. Set VLLM_RAISE_ON_LOGIT_NANS=1, if your "
            "vLLM has that.",
            parallel.worker_cls,
        )


def why_not_experts(config: Any) -> str:
    """Why the data- and expert-parallel groups stay with vLLM, or "" if they do not."""
    parallel = config.parallel_config
    if not parallel.is_moe_model:
        return "the model has no experts"
    if parallel.data_parallel_size == 1 and not parallel.use_sequence_parallel_moe:
        return "no tokens travel to other ranks' experts"
    if parallel.all2all_backend not in _GATHERING_BACKENDS:
        return f"the all2all backend is {parallel.all2all_backend}"
    if getattr(parallel, "enable_fault_tolerance", False):
        return "they must outlive a rank"
    if _hides_earlier_stages(parallel):
        return "a failed call in an earlier pipeline stage would not be seen"
    has_crossing_groups = (
        parallel.tensor_parallel_size > 1 and not parallel.use_sequence_parallel_moe
    )
    if has_crossing_groups and not _raises_on_nan():
        return "a failed call in another rank's data-parallel group would not be seen"
    return ""


def deadline(config: Any) -> timedelta:
    """Unless the user has set one, it comes before vLLM gives up on a step without a diagnosis."""
    seconds = None if config is None else config.parallel_config.distributed_timeout_seconds
    return timedelta(seconds=seconds or _SHARE_OF_STEP * envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)


def pool_bytes(config: Any) -> int:
    """The size of our pool for vLLM's CUDA graphs, which is 0 if there are none."""
    has_graphs = config is not None and bool(config.compilation_config.cudagraph_mode)
    return settings.read().pool_bytes if has_graphs else 0


def has_our_worker(parallel: Any) -> bool:
    return parallel.worker_cls in (_VLLM_WORKER, _OUR_WORKER)


def _bypasses_worker(parallel: Any) -> bool:
    is_old = not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)
    return parallel.distributed_executor_backend == "ray" and is_old


def _raises_on_nan() -> bool:
    return getattr(envs, "VLLM_RAISE_ON_LOGIT_NANS", False)


def _hides_earlier_stages(parallel: Any) -> bool:
    """vLLM only logs the error of an earlier stage, whose NaN has by then gone on to the next."""
    sees_nan = _raises_on_nan() or (envs.VLLM_COMPUTE_NANS_IN_LOGITS and has_our_worker(parallel))
    return parallel.pipeline_parallel_size > 1 and not sees_nan
