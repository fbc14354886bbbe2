"""Real models, sharded."""

import os
import subprocess
import sys

import pytest
import torch

from mylib.testing import on_ranks, placement
from reference import WORLD_SIZES, allreduce

transformers = pytest.importorskip("transformers", reason="needs transformers")

ENCODER = os.environ.get("MYLIB_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
SENTENCES = [
    ["A man is playing a guitar on the stage.", "The stock market fell sharply today."],
    ["Eight cards add up their partial sums.", "She bakes bread every Sunday morning."],
]


class Rows(torch.nn.Module):
    def __init__(self, whole, kept):
        super().__init__()
        self.weight, self.bias = whole.weight[:, kept].contiguous(), whole.bias

    def forward(self, x):
        return allreduce(torch.nn.functional.linear(x, self.weight), self.bias)


def keep_outputs(linear, kept):
    linear.weight = torch.nn.Parameter(linear.weight[kept].clone())
    linear.bias = torch.nn.Parameter(linear.bias[kept].clone())


def shard_bert(model, ctx):
    def share(count, width=1):
        return slice(*(count * r // ctx.world_size * width for r in (ctx.rank, ctx.rank + 1)))

    config = model.config
    heads = share(config.num_attention_heads, config.hidden_size // config.num_attention_heads)
    units = share(config.intermediate_size)
    for layer in model.encoder.layer:
        attention = layer.attention
        for projection in (attention.self.query, attention.self.key, attention.self.value):
            keep_outputs(projection, heads)
        attention.output.dense = Rows(attention.output.dense, heads)
        keep_outputs(layer.intermediate.dense, units)
        layer.output.dense = Rows(layer.output.dense, units)


@pytest.fixture(scope="module")
def encoder_and_batches():
    try:
        model = transformers.AutoModel.from_pretrained(ENCODER, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    except OSError:
        pytest.skip(f"{ENCODER} could not be downloaded; MYLIB_TEST_ENCODER may name a folder")
    with torch.no_grad():
        batches = [
            model.embeddings(
                tokenizer(texts, padding="max_length", max_length=16, return_tensors="pt").input_ids
            )
            for texts in SENTENCES
        ]
    return model, batches


@on_ranks(*WORLD_SIZES, timeout=600)
def test_a_pretrained_encoder_matches_its_unsharded_self(ctx, encoder_and_batches):
    """On a GPU it runs in a CUDA graph."""
    model, batches = encoder_and_batches
    model.to(ctx.device).requires_grad_(False)
    batches = [batch.to(ctx.device) for batch in batches]
    expected = [model.encoder(batch).last_hidden_state for batch in batches]
    shard_bert(model, ctx)
    model.requires_grad_(False)
    before = ctx.comm.stats()["calls"]
    static = batches[0].clone()
    result = model.encoder(static).last_hidden_state
    if static.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = model.encoder(static).last_hidden_state
    for batch, whole in zip(batches, expected, strict=True):
        static.copy_(batch)
        if static.is_cuda:
            graph.replay()
        else:
            result = model.encoder(static).last_hidden_state
        torch.testing.assert_close(result, whole, rtol=1e-4, atol=1e-4)
    after = ctx.comm.stats()["calls"]
    assert after["custom"] - before["custom"] == 12 * (2 if static.is_cuda else 3)
    assert after["nccl"] == before["nccl"]


def demo(*arguments, launcher=(), env=None):
    command = [sys.executable, *launcher, "-m", "mylib", "demo", "--tokens", "4", *arguments]
    env = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=env)


@pytest.mark.parametrize("torchrun", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_demo_falls_back_to_random_weights(tmp_path, torchrun):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    if placement(5) == "mps":
        # This process may have an MPS server already, and two would take turns on the GPU.
        offline["MYLIB_TEST_PLACEMENT"] = "cpu"
    done = demo("--world-size", "5", launcher=launcher if torchrun else (), env=offline)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Could not download" in done.stdout
    assert f"random weights, sharded over {2 if torchrun else 5} ranks" in done.stdout
    assert "the output matches" in done.stdout
    assert "custom: 20 calls" in done.stdout


def test_the_demo_names_a_model_that_it_cannot_load(tmp_path):
    done = demo("--model", str(tmp_path))
    assert done.returncode == 2
    assert f"--model {tmp_path} cannot be loaded" in done.stderr
