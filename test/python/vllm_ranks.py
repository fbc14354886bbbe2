"""Runs a test on two processes that have the vLLM plug-in switched on."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import tempfile
from unittest import mock

import pytest
import torch

import vllm_without_gpu
from engine_ranks import listening, register, run_registered, until_exit
from mylib.testing import Ranks, placement

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is missing")

# Else vLLM reports its use, and looks for its address on the network.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
SMALL = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
EXPERTS = {
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}


def without_settings():
    return {name: text for name, text in os.environ.items() if not name.startswith("MYLIB_VLLM")}


@functools.cache
def _ranks(kind):
    env = dict.fromkeys(os.environ.keys() - without_settings().keys(), "") | PRIVATE
    env |= {"MYLIB_VLLM": "1", "VLLM_DIST_IDENT": str(os.getpid())}
    env |= {"VLLM_CACHE_ROOT": until_exit.enter_context(tempfile.TemporaryDirectory())}
    if placement(2) != "own-gpu":
        env |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    if placement(2) == "cpu":
        env |= {"VLLM_DISABLE_PYNCCL": "1", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"}
    return until_exit.enter_context(Ranks(2, env=env, placement="cpu" if kind == "cpu" else None))


def on_two_ranks(body=None, *, platforms=("cuda",), cases=(None,)):
    """Like `on_ranks`, for each of vLLM's `platforms`. The body gets a case that is not None."""
    if body is None:
        return functools.partial(on_two_ranks, platforms=platforms, cases=cases)
    name = register(body)

    @needs_vllm
    @pytest.mark.parametrize("case", cases, ids=lambda case: case or "")
    @pytest.mark.parametrize("kind", platforms)
    def test(kind, case):
        if kind == "cuda" and placement(2) == "cpu" and not vllm_without_gpu.driver_stub().exists():
            pytest.skip("needs a GPU, or the CUDA toolkit")
        _ranks(kind).run(_run_body, name, kind, case, timeout=900)

    return test


def _run_body(ctx, name, kind, case):
    _start(kind, ctx.device.type)
    run_registered(name, ctx, *([] if case is None else [case]))


@functools.cache
def _start(kind, device_type):
    if device_type == "cpu":
        vllm_without_gpu.select(kind)
        until_exit.enter_context(vllm_without_gpu.inspecting_here())
        if kind == "cuda":
            vllm_without_gpu.add_kernels()
    importlib.import_module("vllm.plugins").load_general_plugins()


def save_model(kind, sizes=None):
    """Returns the folder of a small model of that kind, without weights."""
    import transformers

    folder = until_exit.enter_context(tempfile.TemporaryDirectory())
    sizes = SMALL | (EXPERTS if "Moe" in kind else {}) | (sizes or {})
    getattr(transformers, f"{kind}Config")(
        architectures=[f"{kind}ForCausalLM"], dtype="bfloat16", **sizes
    ).save_pretrained(folder)
    return folder


def save_random_weights(folder):
    """Returns Hugging Face's unsharded model, in float32."""
    import transformers

    torch.manual_seed(0)
    theirs = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(theirs)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += torch.randn_like(weight) / 4
    # In a process group, only rank 0 would save.
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        model.save_pretrained(folder)
    return model.float().eval()


def engine_config(kind="Llama", sizes=None, **options):
    """What vLLM makes of these options, for the model of `save_model`."""
    from vllm.engine.arg_utils import EngineArgs

    folder = save_model(kind, sizes)
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"} | options
    arguments = EngineArgs(folder, skip_tokenizer_init=True, max_model_len=128, **options)
    return arguments.create_engine_config()


@contextlib.contextmanager
def groups(ctx, config=None):
    """Sets vLLM's groups up as its worker does, and yields the tensor-parallel one."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state as state
    from vllm.platforms import current_platform

    parallel = config and config.parallel_config
    sizes = (parallel.tensor_parallel_size, parallel.pipeline_parallel_size) if config else (2, 1)
    backend, on_cpu = current_platform.dist_backend, ctx.device.type == "cpu"
    state.set_custom_all_reduce(ctx.placement == "own-gpu")
    with set_current_vllm_config(config or VllmConfig()):
        try:
            with vllm_without_gpu.groups_on_the_cpu() if on_cpu else contextlib.nullcontext():
                # Without a configuration, vLLM takes the world as it is.
                with set_current_vllm_config(VllmConfig()):
                    index = ctx.device.index or 0
                    state.init_distributed_environment(2, ctx.rank, "env://", index, backend)
                state.initialize_model_parallel(*sizes, backend=backend)
            yield state.get_tp_group()
        finally:
            state.destroy_model_parallel()


def variables(**values):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in values.items()})


@contextlib.contextmanager
def logged(level):
    """Yields the lines of that level which the plug-in gives to vLLM's log."""
    import vllm.logger

    lines, logger = [], logging.getLogger("vllm.mylib")
    vllm.logger._print_warning_once.cache_clear()
    with listening(
        logger, lambda each: each.levelname == level and lines.append(each.getMessage())
    ):
        yield lines


def own(ctx, xs):
    return xs[ctx.rank].to(ctx.device, copy=True)
