"""A real vLLM engine with the plug-in, beside Hugging Face's unsharded model and vLLM alone."""

import importlib.metadata
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import vllm_cpu_engine
from mylib.testing import placement
from reference import calls_of, needs_gpu
from vllm_ranks import PRIVATE, needs_vllm, save_model, save_random_weights

pytestmark = needs_vllm

PROMPT, NEW_TOKENS = list(range(3, 120, 3)), 16
OFF = {"MYLIB_VLLM": "0"}
PLAIN = {"MYLIB_VLLM": "1", "MYLIB_VLLM_FUSE": "0", "MYLIB_VLLM_LINEAR": "0"}
FUSED = {"MYLIB_VLLM": "1", "MYLIB_VLLM_FUSE": "1", "MYLIB_VLLM_LINEAR": "1"}
SIZES = {"num_attention_heads": 8, "moe_intermediate_size": 512}
SIZES |= {"num_experts": 8, "num_experts_per_tok": 8}
FUSED_OPERATORS = {
    "Llama": {"car_allreduce_rmsnorm", "linear_as_allreduce_rmsnorm"},
    "Qwen3Moe": {
        "car_allreduce_rmsnorm",
        "linear_as_allreduce_rmsnorm",
        "car_moe_allreduce_rmsnorm",
    },
}


class Probe:
    """vLLM mixes this into its workers."""

    def mylib_calls(self):
        return calls_of(self.group().device_communicator.car)

    def workspace_bytes(self):
        return self.group().device_communicator.car.stats()["workspace_bytes"]

    def start_counting(self):
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self.profile.start()

    def operators(self):
        """Those that have run outside CUDA graphs since `start_counting`."""
        self.profile.stop()
        return {event.name for event in self.profile.events() if "mylib" in event.name}

    def bytes_in_our_pool(self):
        segments = self.group().device_communicator._pool.snapshot()
        return sum(segment["total_size"] for segment in segments)

    def disagree(self):
        """On a GPU, this call fails without raising."""
        group = self.group()
        group.all_reduce(torch.ones(8 + group.rank_in_group, device=group.device))

    def group(self):
        from vllm.distributed import get_tp_group

        return get_tp_group()


def in_engine(body, env, folder, size=2, **options):
    """Returns `body(engine)`, from a new process."""
    if placement(1) == "cpu" and not importlib.metadata.version("vllm").startswith("0.26."):
        pytest.skip("needs a GPU, or vLLM 0.26, whose CPU platform needs few kernels")
    # vLLM wants a GPU for each rank. Naming a placement says that this one has been made to share.
    fits = placement(size) == "own-gpu" or (placement(size), size) == ("cpu", 2)
    if not fits and not os.environ.get("MYLIB_TEST_PLACEMENT"):
        pytest.skip(f"needs {size} GPUs")
    options |= {"model": folder, "tensor_parallel_size": size}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(start_and_run, body, env, options).result()


def start_and_run(body, env, options):
    os.environ.update(PRIVATE | env)
    if placement(1) == "cpu":
        vllm_cpu_engine.prepare()
    import vllm

    engine = vllm.LLM(
        attention_backend=None if placement(1) == "cpu" else "TRITON_ATTN",
        distributed_executor_backend="mp",
        enable_prefix_caching=False,
        gpu_memory_utilization=0.1,
        kernel_config={"moe_backend": "auto" if placement(1) == "cpu" else "triton"},
        kv_cache_memory_bytes=2**26,
        max_logprobs=-1,
        max_model_len=128,
        max_num_seqs=2,
        skip_tokenizer_init=True,
        worker_extension_cls=f"{__name__}.Probe",
        **options,
    )
    try:
        return body(engine)
    finally:
        # Otherwise this process would wait for the engine's at its end.
        engine.llm_engine.engine_core.shutdown()


def generate(engine, prompt=PROMPT):
    """The greedy tokens, and the logarithms of all probabilities at each of them."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1)
    (result,) = engine.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
    (output,) = result.outputs
    scores = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
    return list(output.token_ids), scores


def generate_around_sleep(engine):
    results = [generate(engine)]
    if engine.llm_engine.model_config.enable_sleep_mode:
        awake = engine.collective_rpc("workspace_bytes")
        engine.sleep()
        assert max(engine.collective_rpc("workspace_bytes")) < min(awake)
        engine.wake_up()
        results.append(generate(engine))
    # These prompts are longer than any captured batch. The first is one of small batches.
    engine.collective_rpc("start_counting")
    for prompt in (PROMPT[:20], PROMPT):
        generate(engine, prompt)
    return results, engine.collective_rpc("mylib_calls"), engine.collective_rpc("operators")


def generate_from_a_pool(engine):
    return generate(engine), engine.collective_rpc("bytes_in_our_pool")


def generate_after_a_failure(engine):
    def fail_and_generate():
        engine.collective_rpc("disagree")
        generate(engine)

    generate(engine)
    with pytest.raises(Exception, match=r"ranks disagree|EngineCore encountered an issue"):
        fail_and_generate()


def assert_like_unsharded(whole, tokens, scores):
    with torch.no_grad():
        right = whole(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -NEW_TOKENS:]
    # The scores differ from the logits by a constant in each row.
    error = torch.tensor(scores) - right
    assert (error - error.mean(-1, keepdim=True)).norm() / right.norm() < 0.03


def test_with_only_the_allreduce_replaced_the_tokens_are_vllms_own():
    save_random_weights(folder := save_model("Llama", SIZES))
    ours, theirs = (in_engine(generate, env, folder, enforce_eager=True) for env in (PLAIN, OFF))
    assert ours == theirs


@pytest.mark.parametrize("eager", [True, False], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", ["Llama", "Qwen3Moe"])
@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_logits_are_the_unsharded_models(size, kind, eager):
    whole = save_random_weights(folder := save_model(kind, SIZES))
    options = {"enforce_eager": eager, "enable_sleep_mode": placement(1) != "cpu"}
    results, calls, operators = in_engine(generate_around_sleep, FUSED, folder, size, **options)
    assert calls == [calls[0]] * size
    assert calls[0] > 2 * whole.config.num_hidden_layers
    if placement(1) != "cpu":
        fused = {"car_local_linear"} | (set() if eager else FUSED_OPERATORS[kind])
        assert all(fused <= {name.partition("::")[2] for name in ran} for ran in operators)
    for result in results:
        assert_like_unsharded(whole, *result)


@needs_gpu
def test_graphs_can_allocate_from_our_pool():
    whole = save_random_weights(folder := save_model("Llama", SIZES))
    env = FUSED | {"MYLIB_VLLM_POOL_BYTES": str(2**28)}
    result, used = in_engine(generate_from_a_pool, env, folder)
    assert min(used) > 0
    assert_like_unsharded(whole, *result)


def test_no_token_is_served_after_a_failed_call(capfd):
    save_random_weights(folder := save_model("Llama", SIZES))
    in_engine(generate_after_a_failure, FUSED, folder)
    assert "ranks disagree" in "".join(capfd.readouterr())
