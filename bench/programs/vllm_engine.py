"""Times your own vLLM's engine on your own GPUs, with the plug-in off and on.

Each setting gets a new engine, since the plug-in is chosen when vLLM is imported. The engines run
one after another, and the one without the plug-in runs first and last, which shows the noise.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import transformers

from bench import common

OFF, OFF_AGAIN, FASTEST = "Off", "Off, again", "Linear layers too"
SETTINGS = {
    OFF: {"MYLIB_VLLM": "0"},
    "Allreduce": {"MYLIB_VLLM": "1", "MYLIB_VLLM_FUSE": "0", "MYLIB_VLLM_LINEAR": "0"},
    "Norms too": {"MYLIB_VLLM": "1", "MYLIB_VLLM_FUSE": "1", "MYLIB_VLLM_LINEAR": "0"},
    FASTEST: {"MYLIB_VLLM": "1", "MYLIB_VLLM_FUSE": "1", "MYLIB_VLLM_LINEAR": "1"},
    OFF_AGAIN: {"MYLIB_VLLM": "0"},
}
# These have the shapes of Llama 3 8B and of Qwen3 30B A3B, with fewer layers. Their vocabulary is
# small, so that the gather of the logits does not count.
_HEADS = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 4096, "dtype": "bfloat16"}
MODELS = {
    "dense": transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=16,
        hidden_size=4096,
        intermediate_size=14336,
        num_key_value_heads=8,
        **_HEADS,
    ),
    "experts": transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        num_hidden_layers=8,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        num_key_value_heads=4,
        **_HEADS,
    ),
}
PROMPT, STEPS, PREFILL = 16, 64, 256
# A prefill is one step, and so varies more than the many steps of a decoding do.
ROUNDS, PREFILL_ROUNDS = 7, 40
SMALL_BATCHES, TARGET, LIMIT = (1, 8), 1.1, 0.97


class Probe:
    """vLLM mixes this into its workers."""

    model_runner: Any

    def randomize(self) -> None:
        """vLLM's dummy weights are so small that all tokens would choose the same experts."""
        torch.manual_seed(0)
        for weight in self.model_runner.get_model().parameters():
            if weight.dim() == 1:
                weight.data.fill_(1)
            else:
                weight.data.copy_(torch.randn_like(weight, dtype=torch.float32) / 50)

    def start_timing_graphs(self) -> None:
        self._events: list[list[torch.cuda.Event]] = []
        replay = torch.cuda.CUDAGraph.replay

        def timed(graph: torch.cuda.CUDAGraph) -> None:
            self._events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            self._events[-1][0].record()
            replay(graph)
            self._events[-1][1].record()

        self._patch = mock.patch.object(torch.cuda.CUDAGraph, "replay", timed)
        self._patch.start()

    def stop_timing_graphs(self) -> list[float]:
        """Returns the microseconds that each replay took on the GPU."""
        self._patch.stop()
        if self._events:
            torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in self._events]

    def place(self) -> tuple[bool, str, str]:
        """Whether mylib carries the tensor-parallel group, and the name and identity of the GPU."""
        from vllm.distributed import get_tp_group

        group = get_tp_group()
        is_ours = getattr(group.device_communicator, "car", None) is not None
        if group.device.type == "cpu":
            return is_ours, "CPU", ""
        card = torch.cuda.get_device_properties(group.device)
        return is_ours, card.name, str(card.uuid)


def measure(setting: str, options: dict[str, Any], batches: list[int]) -> tuple[str, list[float]]:
    """Returns the placement, and the result of `rates_of`."""
    os.environ.update(SETTINGS[setting])
    import vllm

    engine = vllm.LLM(**options, worker_extension_cls=f"{__name__}.Probe")
    try:
        if options.get("load_format") == "dummy":
            engine.collective_rpc("randomize")
        are_ours, cards, identities = zip(*engine.collective_rpc("place"), strict=True)
        if setting not in (OFF, OFF_AGAIN) and not all(are_ours):
            raise RuntimeError("vLLM runs without the plug-in, and its log above says why")
        where = f"{len(cards)} ranks on {len(set(identities))} x {cards[0]}"
        return f"vLLM {vllm.__version__}, {where}", rates_of(engine, batches)
    finally:
        # Otherwise this process would wait for the engine's at its end.
        engine.llm_engine.engine_core.shutdown()


def rates_of(engine: Any, batches: list[int]) -> list[float]:
    """Returns the tokens a second of each batch's decoding and of a prefill, and then those that
    each batch's CUDA graph allows, which are NaN without graphs."""
    import vllm

    generator = torch.Generator().manual_seed(0)

    def seconds(batch: int, length: int, new_tokens: int) -> float:
        ids = torch.randint(256, (batch, length), generator=generator).tolist()
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        began = time.perf_counter()
        engine.generate([{"prompt_token_ids": each} for each in ids], sampling, use_tqdm=False)
        return time.perf_counter() - began

    def typical(batch: int, length: int, new_tokens: int) -> float:
        rounds = ROUNDS if new_tokens > 1 else PREFILL_ROUNDS
        # The first round only warms up.
        times = [seconds(batch, length, new_tokens) for _ in range(rounds + 1)]
        return statistics.median(times[1:])

    def rate_on_gpu(batch: int) -> float:
        """Counts only the graph of a decode step, on the rank that was last to start it."""
        engine.collective_rpc("start_timing_graphs")
        seconds(batch, PROMPT, 1 + 2 * STEPS)
        times = engine.collective_rpc("stop_timing_graphs")
        steps = list(map(min, *times))[-STEPS:]
        return batch * 1e6 / statistics.median(steps) if len(steps) == STEPS else math.nan

    rates = [
        batch * STEPS / (typical(batch, PROMPT, 1 + STEPS) - typical(batch, PROMPT, 1))
        for batch in batches
    ]
    return [*rates, PREFILL / typical(1, PREFILL, 1), *map(rate_on_gpu, batches)]


def race(options: dict[str, Any], batches: list[int]) -> dict[str, list[float]]:
    rates = {}
    for setting in SETTINGS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            where, rates[setting] = process.submit(measure, setting, options, batches).result()
        print(f"{setting}: {where}", flush=True)
    return rates


def report(rates: dict[str, list[float]], batches: list[int], model: str) -> None:
    decoding = [f"Decoding, batch {batch}" for batch in batches]
    works = [*decoding, f"Prefill of {PREFILL} tokens"]
    for title, rows, part in [
        ("Tokens a second", works, slice(len(works))),
        ("Tokens a second of the GPU's time in a step's graph", decoding, slice(len(works), None)),
    ]:
        some = {setting: each[part] for setting, each in rates.items()}
        if all(map(math.isfinite, some[OFF])):
            print(f"\n{title}\n")
            common.print_table(["Work", *some], zip(rows, *some.values(), strict=True))
            compare(some, batches, model)


def compare(rates: dict[str, list[float]], batches: list[int], model: str) -> None:
    theirs = list(map(max, rates[OFF], rates[OFF_AGAIN]))
    for setting in [each for each in rates if each not in (OFF, OFF_AGAIN)]:
        ratios = [ours / peer for ours, peer in zip(rates[setting], theirs, strict=True)]
        common.print_worst(f"{setting}, beside the faster run without mylib", ratios, LIMIT)
        small = [ratios[n] for n, batch in enumerate(batches) if batch in SMALL_BATCHES]
        if (model, setting) == ("dense", FASTEST) and small:
            common.print_speedup(f"{setting}, decoding batches of 1 and 8", small, TARGET)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="dense",
        help="dense or experts, which have random weights, or any model that vLLM can load",
    )
    parser.add_argument("--layers", type=int, help="of dense or experts, which have 16 and 8")
    parser.add_argument("--tensor-parallel-size", type=int, default=2)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument(
        "--options", type=json.loads, default={}, help="more keywords of vllm.LLM, as a JSON object"
    )


def main(
    model: str,
    layers: int | None,
    tensor_parallel_size: int,
    batches: list[int],
    options: dict[str, Any],
) -> None:
    if not importlib.util.find_spec("vllm"):
        sys.exit(
            "This benchmark needs vLLM. Install mylib into vLLM's environment, and run it there."
        )
    if tensor_parallel_size < 2 or min(batches) < 1:
        sys.exit("The tensor-parallel size must be at least 2, and each batch at least 1.")
    if layers is not None:
        if model not in MODELS or layers < 1:
            sys.exit("--layers must be at least 1, and applies only to dense and experts.")
        MODELS[model].num_hidden_layers = layers
    with tempfile.TemporaryDirectory() as folder:
        defaults = {
            "model": model,
            "tensor_parallel_size": tensor_parallel_size,
            "max_model_len": 2 * PREFILL,
            "max_num_seqs": max(batches),
            "enable_prefix_caching": False,
            "skip_tokenizer_init": True,
        }
        if model in MODELS:
            MODELS[model].save_pretrained(folder)
            defaults |= {"model": folder, "load_format": "dummy"}
        report(race(defaults | options, batches), batches, model)
