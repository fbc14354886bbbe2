"""A tensor-parallel Llama decoder, compared with Hugging Face's own.

As a program, it reports the perplexity of each weight format on the text in a file.
"""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

from mylib.nn import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from mylib.testing import Context, Ranks, on_ranks

MODEL = os.environ.get("MYLIB_TEST_LLAMA", "HuggingFaceTB/SmolLM2-135M-Instruct")
FORMATS = {
    "dense": {},
    "fp8, by row": {"weight_format": "fp8"},
    "fp8, by block": {"weight_format": "fp8", "granularity": "block"},
    "fp8, by tensor": {"weight_format": "fp8", "granularity": "tensor"},
    "int4": {"weight_format": "int4"},
}


class Projection(nn.Module):
    """A row-parallel projection, the residual, and the norm that follows, in one operator."""

    def __init__(self, linear: nn.Linear, norm: Any, **options: Any) -> None:
        super().__init__()
        self.linear = RowParallelLinear.from_module(linear, **options)
        self.gain, self.eps = norm.weight, norm.variance_epsilon

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.linear(x, residual=residual, norm_weight=self.gain, eps=self.eps)


class Layer(nn.Module):
    """Each rank has some of the key heads, with their query heads, and some hidden units."""

    def __init__(self, whole: Any, next_norm: Any, **format: str) -> None:
        super().__init__()
        attention, mlp = whole.self_attn, whole.mlp
        self.head = attention.head_dim
        queries = self.head * attention.num_key_value_groups
        column = functools.partial(ColumnParallelLinear.from_module, **format)
        self.q = column(attention.q_proj, multiple_of=queries)
        self.k = column(attention.k_proj, multiple_of=self.head)
        self.v = column(attention.v_proj, multiple_of=self.head)
        norm = whole.post_attention_layernorm
        self.out = Projection(attention.o_proj, norm, multiple_of=queries, **format)
        self.gate, self.up = column(mlp.gate_proj), column(mlp.up_proj)
        self.down = Projection(mlp.down_proj, next_norm, activation="silu_mul", **format)

    def forward(
        self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        def heads(projection: nn.Module) -> Tensor:
            return projection(x).unflatten(-1, (-1, self.head)).transpose(1, 2)

        def rotated(y: Tensor) -> Tensor:
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        q, k, v = rotated(heads(self.q)), rotated(heads(self.k)), heads(self.v)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x, residual = self.out(mixed.transpose(1, 2).flatten(2), residual)
        return self.down(torch.cat([self.gate(x), self.up(x)], -1), residual)


class Decoder(nn.Module):
    """The layers' weights are in `format`. The embedding and the head stay dense."""

    def __init__(self, whole: Any, **format: str) -> None:
        super().__init__()
        body = whole.model
        norms = [*(layer.input_layernorm for layer in body.layers), body.norm]
        self.embedding = VocabParallelEmbedding.from_module(body.embed_tokens)
        self.rotary, self.first_norm = body.rotary_emb, norms[0]
        self.layers = nn.ModuleList(
            Layer(layer, norm, **format) for layer, norm in zip(body.layers, norms[1:], strict=True)
        )
        self.logits = ColumnParallelLinear.from_module(whole.lm_head, gather_output=True)

    def forward(self, tokens: Tensor) -> Tensor:
        residual = self.embedding(tokens)
        angles = self.rotary(residual, torch.arange(tokens.shape[1], device=tokens.device)[None])
        x = self.first_norm(residual)
        for layer in self.layers:
            x, residual = layer(x, residual, *angles)
        return self.logits(x)


def assert_matches(context: Context, whole: Any, tokens: Tensor) -> Tensor:
    whole = whole.to(context.device)
    tokens = tokens.to(context.device)
    with torch.no_grad():
        logits = Decoder(whole)(tokens)
        torch.testing.assert_close(logits, whole(tokens).logits, rtol=1e-3, atol=1e-3)
    return logits


@torch.no_grad()
def perplexities(context: Context, whole: Any, windows: Tensor) -> dict[str, float]:
    """Returns that of the unsharded bfloat16 model, and that of each format."""
    whole, windows = whole.to(context.device, torch.bfloat16), windows.to(context.device)

    def of(logits_of: Callable[[Tensor], Tensor]) -> float:
        losses = [
            functional.cross_entropy(logits_of(window[None])[0, :-1].float(), window[1:])
            for window in windows
        ]
        return torch.stack(losses).mean().exp().item()

    sharded = {name: of(Decoder(whole, **format)) for name, format in FORMATS.items()}
    return {"unsharded": of(lambda tokens: whole(tokens).logits)} | sharded


def load() -> tuple[Any, Any]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(MODEL)


def windows_of(tokenizer: Any, text: str, count: int, length: int) -> Tensor:
    tokens = tokenizer(" ".join(text.split()), verbose=False).input_ids
    if len(tokens) < count * length:
        raise ValueError(f"the text has {len(tokens)} tokens, and {count * length} are needed")
    return torch.tensor(tokens[: count * length]).view(count, length)


@pytest.fixture
def pretrained() -> tuple[Any, Any]:
    pytest.importorskip("transformers", reason="needs transformers")
    try:
        return load()
    except OSError:
        pytest.skip(f"{MODEL} could not be downloaded; MYLIB_TEST_LLAMA may name a folder")


@on_ranks(2, timeout=600)
def test_with_real_weights(ctx: Context, pretrained: tuple[Any, Any]) -> None:
    model, tokenizer = pretrained
    tokens = tokenizer("one, two, three, four,", return_tensors="pt").input_ids
    assert tokenizer.decode(assert_matches(ctx, model, tokens)[0, -1].argmax()) == " five"


@on_ranks(2, timeout=600)
def test_each_format_keeps_the_perplexity(ctx: Context, pretrained: tuple[Any, Any]) -> None:
    model, tokenizer = pretrained
    found = perplexities(ctx, model, windows_of(tokenizer, topics["objects"], 1, 96))
    limits = {name: 1.7 if name == "int4" else 1.1 for name in FORMATS} | {"dense": 1.02}
    assert all(found[name] < limit * found["unsharded"] for name, limit in limits.items()), found


@on_ranks(2, timeout=600)
def test_with_random_weights(ctx: Context) -> None:
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    sizes = {"hidden_size": 192, "intermediate_size": 301, "vocab_size": 101}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, **counts, attention_bias=True, mlp_bias=True)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    assert_matches(ctx, model, torch.randint(101, (3, 7)))


def perplexities_of(context: Context, text: str) -> dict[str, float]:
    model, tokenizer = load()
    return perplexities(context, model, windows_of(tokenizer, text, count=8, length=512))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of English prose")
    prose = parser.parse_args().text.read_text()
    with Ranks(2) as ranks:
        found = ranks.run(perplexities_of, prose, timeout=3600)[0]
    for name, value in found.items():
        print(f"{name:16}{value:8.2f}{value / found['unsharded'] - 1:+9.1%}")
