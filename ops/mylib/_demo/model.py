"""Finds and loads the demo's model. A source is a name or a folder, or None for random weights."""

import argparse
from typing import Any

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class UnusableError(Exception):
    """The model or the prompt that the user gave cannot be used."""


class _Bytes:
    """The tokenizer of the model with random weights."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


def find(options: argparse.Namespace, default: str, world_size: int) -> str | None:
    """Downloads the model if need be, and returns its source."""
    asked, prompt, tokens = options.model, options.prompt, options.tokens
    source: str | None = asked or default
    try:
        model, tokenizer = load(source)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        if asked:
            raise UnusableError(f"--model {asked} cannot be loaded: {reason}") from error
        print(f"Could not download {default} ({reason})")
        print("Running a small model with random weights instead.", flush=True)
        source = None
        model, tokenizer = load(source)
    if world_size > model.config.n_head:
        raise UnusableError(
            f"the model has {model.config.n_head} heads, too few for {world_size} ranks"
        )
    length = len(tokenizer.encode(prompt))
    if length == 0:
        raise UnusableError(
            "--prompt has no tokens; is it empty, or does the model lack a tokenizer?"
        )
    if length + tokens > model.config.n_positions:
        raise UnusableError(
            f"--prompt and --tokens come to {length + tokens} tokens, "
            f"and the model takes {model.config.n_positions}"
        )
    return source


def load(source: str | None) -> tuple[Any, Any]:
    """Returns the model and its tokenizer."""
    if source is None:
        config = transformers.GPT2Config(
            vocab_size=256, n_embd=192, n_layer=2, n_head=12, initializer_range=0.2
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return transformers.GPT2LMHeadModel(config).eval(), _Bytes()
    kind = transformers.AutoConfig.from_pretrained(source).model_type
    if kind != "gpt2":
        raise ValueError(f"it is a {kind} model, and the demo shards GPT-2")
    model = transformers.GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(source)
