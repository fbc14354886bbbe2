"""Times a DDP step with the int8 hook beside one with PyTorch's bf16 hook, both over NCCL.

The batch is small, so that communication dominates. Ranks that share a GPU use NCCL's sockets. On
the CPU ours has shared memory and theirs gloo, which says nothing about the codec.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import mylib
from bench import common
from mylib.testing import Context

WIDTH, LAYERS, BATCH, STEPS = 2048, 8, 8, 3
TARGET = 1.5
THEIRS = "PyTorch's bf16 hook"


def replicated(context: Context, group: dist.ProcessGroup) -> DistributedDataParallel:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(context.device)
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


def step_of(context: Context, model: DistributedDataParallel) -> Callable[[], None]:
    generator = torch.Generator().manual_seed(context.rank)
    batch = torch.randn(BATCH, WIDTH, generator=generator).to(context.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def measure(context: Context) -> dict[str, Any]:
    usual: Any = dist.new_group(backend="nccl" if context.device.type == "cuda" else "gloo")
    ours: Any = dist.new_group(backend="car", pg_options=mylib.BackendOptions(transport="nccl"))
    models = {THEIRS: replicated(context, usual)}
    models[THEIRS].register_comm_hook(usual, bf16_compress_hook)
    for name, feedback in (("int8", False), ("int8 with feedback", True)):
        model = models[name] = replicated(context, ours)
        state = mylib.ddp.CodecState(model, "int8", error_feedback=feedback)
        model.register_comm_hook(state, mylib.ddp.codec_hook)
    steps = {name: step_of(context, model) for name, model in models.items()}
    times = common.race({name: common.on_clock(step, STEPS) for name, step in steps.items()})
    gradients = {name: next(model.parameters()).grad for name, model in models.items()}
    expected: Any = gradients[THEIRS]
    for name, gradient in gradients.items():
        if not (gradient - expected).norm() <= 0.05 * expected.norm():
            raise RuntimeError(f"{name} gave a wrong gradient")
    dist.barrier(ours)
    return {"where": common.where(context), "times": times}


def main() -> None:
    result = common.run_once(2, measure)
    times = result["times"]
    print(f"W = 2, {common.size_name(4 * LAYERS * WIDTH**2)} of gradients: {result['where']}\n")
    rows = [(name, time / 1e3, times[THEIRS] / time) for name, time in times.items()]
    common.print_table(["Hook", "Milliseconds a step", "Speed-up"], rows)
    if torch.cuda.is_available():
        for name, _, ratio in rows[1:]:
            common.print_speedup(name, [ratio], TARGET)
