"""Times Hugging Face's tensor-parallel decoding on two CPU ranks, on "car" and on gloo.

Each backend has processes of its own, since the model takes the world. They run in turns.
"""

import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from bench import common
from mylib.testing import Context, Ranks

BACKENDS = ("gloo", "car")
# Llamas with random weights, as (width, layers).
MODELS = [(512, 8), (1024, 8)]
PROMPT, TOKENS, ROUNDS = 16, 32, 7

_loaded: dict[str, Any] = {}


def save_llama(folder: Path, width: int, layers: int) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def join(context: Context, backend: str, folder: Path) -> None:
    rank, size = context.rank, context.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    dist.destroy_process_group()
    store = dist.FileStore(str(folder / backend), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def load(context: Context, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    _loaded["model"] = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")


def decode(context: Context) -> tuple[float, list[int]]:
    """The milliseconds a token takes, and the tokens."""
    prompt = torch.arange(3, 3 + PROMPT)[None]
    dist.barrier()
    began = time.perf_counter()
    tokens = _loaded["model"].generate(
        prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0
    )
    return (time.perf_counter() - began) / TOKENS * 1e3, tokens[0].tolist()


def race(worlds: dict[str, Ranks]) -> dict[str, float]:
    times: dict[str, list[float]] = {backend: [] for backend in worlds}
    answers = set()
    for _ in range(ROUNDS + 1):
        for backend, ranks in worlds.items():
            results = ranks.run(decode, timeout=common.TIMEOUT)
            times[backend].append(max(elapsed for elapsed, _ in results))
            answers |= {tuple(tokens) for _, tokens in results}
    if len(answers) != 1:
        raise RuntimeError("the backends gave different tokens")
    # The first round only warms up.
    return {backend: statistics.median(each[1:]) for backend, each in times.items()}


def main() -> None:
    rows = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        worlds = {name: stack.enter_context(Ranks(2, placement="cpu")) for name in BACKENDS}
        for backend, ranks in worlds.items():
            ranks.run(join, backend, folder)
        for width, layers in MODELS:
            save_llama(model := folder / f"llama-{width}", width, layers)
            for ranks in worlds.values():
                ranks.run(load, model)
            times = race(worlds)
            rows.append((width, layers, *times.values(), times["gloo"] / times["car"]))
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print("Milliseconds a token\n")
    common.print_table(["Width", "Layers", *BACKENDS, "Speed-up"], rows)
    common.print_worst("Beside gloo", [row[-1] for row in rows], 1.0)
