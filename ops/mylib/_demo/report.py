"""What each rank of the demo does: generate, compare and time."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mylib
from mylib._demo.model import load
from mylib._demo.shard import shard

# Relative to the largest logit. Sharding only changes the order of float32 additions.
_TOLERANCE = 1e-3


@torch.inference_mode()
def compare(
    comm: mylib.Communicator, placement: str, source: str | None, prompt: str, tokens: int
) -> tuple[bool, str]:
    """Returns whether the sharded model matches the whole one, and the text that says so."""
    model, tokenizer = load(source)
    model.to(comm.device)
    start = torch.tensor([tokenizer.encode(prompt)], device=comm.device)
    expected, expected_logits = _generate(model, start, tokens)
    shard(model, comm.rank, comm.world_size)
    generated, logits = _generate(model, start, tokens)
    comm.check()
    error = float((logits - expected_logits).abs().max() / expected_logits.abs().max())
    matches = generated == expected and error < _TOLERANCE

    stats = comm.stats()
    where = placement
    if comm.device.type == "cuda":
        where += f", {torch.cuda.get_device_name(comm.device)}"
        where += "" if placement == "own-gpu" else "; ranks share it, so no link is timed"
    lines = [
        f"Model:      {source or 'random weights'}, sharded over {comm.world_size} ranks ({where})",
        f"Prompt:     {prompt!r}",
        f"Sharded:    {tokenizer.decode(generated)!r}",
        f"Unsharded:  {tokenizer.decode(expected)!r}",
        f"Result:     the output {'matches' if matches else 'DIFFERS FROM'} the unsharded model's"
        f" (largest relative difference in the logits: {error:.1e})",
        "Routes:     "
        + "; ".join(
            f"{route}: {calls} calls, {stats['bytes'][route]} bytes"
            for route, calls in stats["calls"].items()
        ),
        "",
    ]
    return matches, "\n".join(lines + _timings(comm, (1, start.shape[1], 512), model.config.n_embd))


def _generate(model: Any, start: Tensor, tokens: int) -> tuple[list[int], Tensor]:
    """Greedy, and on past the end of the text. Returns the new tokens and their logits."""
    output = model.generate(
        start,
        attention_mask=torch.ones_like(start),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, -tokens:].tolist(), torch.cat(output.logits)


def _timings(comm: mylib.Communicator, lengths: tuple[int, ...], width: int) -> list[str]:
    backend = "nccl" if comm.device.type == "cuda" else "gloo"
    group: Any = dist.new_group(backend=backend)
    lines = [f"{'allreduce of':14}{'route':20}{'mylib':>12}{f'torch.distributed ({backend})':>28}"]
    for length in sorted(set(lengths)):
        # Zeros stay finite, however often they are summed.
        x = torch.zeros(length, width, device=comm.device)
        plan = comm.explain(x)
        ours = _microseconds(torch.ops.mylib.car_allreduce_, x)
        theirs = _microseconds(lambda x: dist.all_reduce(x, group=group), x)
        route = f"{plan.route}, {plan.algorithm}"
        lines.append(f"{list(x.shape)!s:14}{route:20}{ours:9.1f} us{theirs:25.1f} us")
    dist.destroy_process_group(group)
    return lines


def _microseconds(call: Callable[[Tensor], object], x: Tensor, calls: int = 20) -> float:
    """An eager call's time: the median of five rounds."""
    rounds = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(calls):
            call(x)
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        rounds.append((time.perf_counter() - began) / calls * 1e6)
    return statistics.median(rounds[1:])
