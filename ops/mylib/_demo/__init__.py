"""python -m mylib demo: starts the ranks, or joins torchrun's."""

import argparse
import importlib.util
import os
import sys

import torch
import torch.distributed as dist

import mylib
from mylib import testing

DEFAULT_MODEL = "openai-community/gpt2"
_TIMEOUT_SECONDS = 3600


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help=f"a GPT-2 on the Hugging Face hub, or a folder (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("--prompt", default="The fastest way to add up numbers on eight GPUs is")
    parser.add_argument("--tokens", type=_positive, default=24, help="to generate (default: 24)")
    parser.add_argument(
        "--world-size", type=_positive, default=2, help="unless torchrun sets it (default: 2)"
    )


def main(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        print("The demo needs transformers: pip install 'transformers>=5'", file=sys.stderr)
        return 2
    from mylib._demo import model

    try:
        if dist.is_torchelastic_launched():
            return _under_torchrun(options)
        source = model.find(options, DEFAULT_MODEL, options.world_size)
    except model.UnusableError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    with testing.Ranks(options.world_size) as ranks:
        outcomes = ranks.run(_on_rank, source, options, timeout=_TIMEOUT_SECONDS)
    matches, report = outcomes[0]
    print(report)
    return 0 if matches else 1


def _on_rank(
    context: testing.Context, source: str | None, options: argparse.Namespace
) -> tuple[bool, str]:
    from mylib._demo.report import compare

    return compare(context.comm, context.placement, source, options.prompt, options.tokens)


def _under_torchrun(options: argparse.Namespace) -> int:
    from mylib._demo import model
    from mylib.testing import _placement

    # Sharing a GPU takes preparation that only mylib.testing makes.
    own_gpu = _placement.gpus() >= int(os.environ["LOCAL_WORLD_SIZE"])
    placement = _placement.OWN_GPU if own_gpu else _placement.CPU
    device = _placement.device_of(placement, int(os.environ["LOCAL_RANK"]))
    if own_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("gloo")
    try:
        # Rank 0 decides for all, so that a download that fails on one rank does not split them.
        decision: list[str | model.UnusableError | None] = [None]
        if dist.get_rank() == 0:
            try:
                decision[0] = model.find(options, DEFAULT_MODEL, dist.get_world_size())
            except model.UnusableError as error:
                decision[0] = error
        dist.broadcast_object_list(decision)
        if isinstance(source := decision[0], model.UnusableError):
            raise source
        with mylib.init(device=device) as comm:
            context = testing.Context(comm.rank, comm.world_size, device, placement, comm)
            matches, report = _on_rank(context, source, options)
        if comm.rank == 0:
            print(report)
        return 0 if matches else 1
    finally:
        dist.destroy_process_group()
