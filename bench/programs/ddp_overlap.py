"""Times a DDP step whose backward pass overlaps its allreduces, on "car" and on "nccl".

Ranks that share a GPU use NCCL's sockets. With NCCL 2.30 or later, NCCL_MULTI_RANK_GPU_ENABLE=1
lets them use its peer memory transport, as GPUs of one host do.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mylib
from bench import common
from mylib.testing import Context

WIDTH, LAYERS, BATCH, STEPS = 4096, 12, 2048, 3
ALONE, THEIRS = "No allreduce", '"nccl"'
BLOCK_LIMITS = [16, 4]
# On some machines, NCCL by default carries messages as large as DDP's buckets.
RAISED = 2**30


def groups_of_both_backends() -> dict[str, Any]:
    def ours(**options: Any) -> Any:
        return dist.new_group(backend="car", pg_options=mylib.BackendOptions(**options))

    groups = dict.fromkeys((ALONE, THEIRS), dist.new_group(backend="nccl"))
    groups |= {
        '"car"': ours(),
        '"car", over NCCL': ours(max_bytes=0),
        '"car", max_bytes raised': ours(max_bytes=RAISED),
    }
    for limit in BLOCK_LIMITS:
        # NCCL's variable, which ranks on a shared GPU have, would override this option.
        if "NCCL_MAX_CTAS" not in os.environ:
            options = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas = limit
            theirs = dist.new_group(backend="nccl", pg_options=options)
            groups[f'"nccl", max_ctas={limit}'] = theirs
        groups[f'"car", max_bytes raised, max_blocks={limit}'] = ours(
            max_bytes=RAISED, max_blocks=limit
        )
    return groups


def replicated(context: Context, group: Any) -> DistributedDataParallel:
    torch.manual_seed(0)
    place: dict[str, Any] = {"device": context.device, "dtype": torch.bfloat16}
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, **place) for _ in range(LAYERS)))
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


def step_of(model: DistributedDataParallel, batch: torch.Tensor, syncs: bool) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        with contextlib.nullcontext() if syncs else model.no_sync():
            model(batch).float().square().sum().backward()

    return step


def measure(context: Context) -> dict[str, Any]:
    models = {name: replicated(context, group) for name, group in groups_of_both_backends().items()}
    torch.manual_seed(context.rank + 1)
    batch = torch.randn(BATCH, WIDTH, device=context.device, dtype=torch.bfloat16)
    steps = {name: step_of(model, batch, name != ALONE) for name, model in models.items()}
    times = common.race({name: common.on_clock(step, STEPS) for name, step in steps.items()})
    gradients: dict[str, Any] = {name: next(models[name].parameters()).grad for name in models}
    for name in gradients.keys() - {ALONE}:
        if not (gradients[name] - gradients[THEIRS]).norm() <= 0.01 * gradients[THEIRS].norm():
            raise RuntimeError(f"{name} gave a wrong gradient")
    return {"where": common.where_with_nccl(context), "times": times}


def main() -> None:
    common.require_gpu()
    result = common.run_once(2, measure)
    times = result["times"]
    print(f"W = 2, {common.size_name(2 * LAYERS * WIDTH**2)} of gradients: {result['where']}\n")
    rows = [(name, time / 1e3, times[THEIRS] / time) for name, time in times.items()]
    common.print_table(["Backend", "Milliseconds a step", "Speed-up"], rows)
