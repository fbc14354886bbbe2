"""Times a decode step of a stack of layers with Llama 3 8B's shapes and random weights, in a CUDA
graph: on mylib's operators, and on torch.ops.symm_mem's allreduces."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench import common
from mylib._bench import symmetric
from mylib.testing import Context

LAYERS, HIDDEN, UNITS, HEAD, QUERY_HEADS, KEY_HEADS = 32, 4096, 14336, 128, 32, 8
CACHED_TOKENS = 512
BATCHES = [1, 32]
EPS = 1e-5
OURS = ["Fused norm", "car_linear"]

# Of an input, a weight, the residual and the norm's weight. It gives the norm and the new residual.
Projection = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Layer:
    """It attends to a fixed cache, without rotary positions."""

    def __init__(self, context: Context) -> None:
        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, device=context.device, dtype=torch.bfloat16)

        queries, keys, units = (n // context.world_size for n in (QUERY_HEADS, KEY_HEADS, UNITS))
        self.queries = queries * HEAD
        self.qkv = noise((queries + 2 * keys) * HEAD, HIDDEN) / 64
        self.out = noise(HIDDEN, queries * HEAD) / 64
        self.gate_up, self.down = noise(2 * units, HIDDEN) / 64, noise(HIDDEN, units) / 256
        self.cache = noise(2, max(BATCHES), keys, CACHED_TOKENS, HEAD)
        self.gain = torch.ones_like(self.qkv[0])

    def step(self, x: Tensor, residual: Tensor, project: Projection) -> tuple[Tensor, Tensor]:
        keys, values = self.cache[:, : len(x)]
        queries = (x @ self.qkv.T)[:, : self.queries].view(*keys.shape[:2], -1, HEAD)
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        x, residual = project(mixed.flatten(1), self.out, residual, self.gain)
        gate, up = (x @ self.gate_up.T).chunk(2, 1)
        return project(functional.silu(gate) * up, self.down, residual, self.gain)


def decode(layers: list[Layer], x: Tensor, project: Projection) -> Tensor:
    residual = x
    for layer in layers:
        x, residual = layer.step(x, residual, project)
    return x


def projections(
    product: Tensor, multicast: bool, gate: Callable[[], object]
) -> dict[str, Projection]:
    @torch.compile(dynamic=False)
    def normalize(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        sums = x + residual
        return functional.rms_norm(sums, gain.shape, gain, EPS), sums

    def fused(x: Tensor, weight: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        x = x @ weight.T
        gate()
        return torch.ops.mylib.car_allreduce_rmsnorm(x, *rest, EPS)

    def linear(x: Tensor, weight: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        return normalize(torch.ops.mylib.car_linear(x, weight), *rest)

    def theirs(allreduce: symmetric.Call, x: Tensor, weight: Tensor, *rest: Tensor) -> Any:
        torch.mm(x, weight.T, out=product)
        gate()
        return normalize(allreduce(), *rest)

    return dict(zip(OURS, [fused, linear], strict=True)) | {
        name: functools.partial(theirs, allreduce)
        for name, allreduce in symmetric.allreduces(product, multicast).items()
    }


def measure(context: Context) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = torch.randn(max(BATCHES), HIDDEN).to(context.device, torch.bfloat16)
    torch.manual_seed(1 + context.rank)
    layers = [Layer(context) for _ in range(LAYERS)]
    memory, multicast = symmetric.empty(inputs.numel(), torch.bfloat16, context.device)
    gate = common.gate_after_gemm(context)
    times = {}
    for batch in BATCHES:
        product = memory[: batch * HIDDEN].view(batch, HIDDEN)
        calls = {
            name: functools.partial(decode, layers, inputs[:batch], project)
            for name, project in projections(product, multicast, gate).items()
        }
        results = [call().float() for call in calls.values()]
        if not all((each - results[-1]).norm() < 0.1 * each.norm() for each in results):
            raise RuntimeError(f"the stacks' outputs differ at batch {batch}")
        times[batch] = common.race({name: common.in_graph(call, 1) for name, call in calls.items()})
    context.comm.check()
    return {"where": common.where(context), "times": times}


def main() -> None:
    common.require_gpu()
    table = []
    for world_size in (2, 4, 8):
        result = common.run_once(world_size, measure, env=symmetric.ENVIRONMENT)
        print(f"W = {world_size}: {result['where']}", flush=True)
        for batch, times in result["times"].items():
            ours = [times.pop(name) / 1000 for name in OURS]
            theirs = min(times.values()) / 1000
            table.append((world_size, batch, *ours, theirs, theirs / ours[0]))
    print("\nMilliseconds a step\n")
    common.print_table(["W", "Batch", *OURS, "symm_mem", "Speed-up"], table)
