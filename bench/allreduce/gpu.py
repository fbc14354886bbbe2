"""Times car_allreduce beside every form of vLLM's, FlashInfer's and symm_mem's: bfloat16, in CUDA
graphs, back to back and between GEMMs."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mylib
from bench import common
from bench.common import KIB, MIB
from bench.peers import flashinfer_peer, vllm_peer
from mylib import _tune
from mylib._bench import symmetric
from mylib.testing import Context, Ranks

SIZES = [size * KIB for size in (2, 8, 32, 64, 128, 256, 512)]
SIZES += [size * MIB for size in (1, 2, 4, 8, 16, 64)]
PEERS = ["vLLM", "FlashInfer", "symm_mem"]
# As peers name an input, and as `python -m mylib tune` does.
KINDS = {"ordinary": "ordinary", "registered": "empty"}
WIDTH = 4096
# The inner dimension of the GEMM before a call, and the outer one of that after it.
INNER = 256

# By name: the tensor that a GEMM would write, and the call on it.
Forms = dict[str, tuple[Tensor, Callable[[], Tensor]]]


class Contenders:
    def __init__(self, context: Context, largest: int) -> None:
        # With max_bytes raised, so that every size runs on the custom kernels.
        connect = functools.partial(mylib.init, max_bytes=largest, timeout=30)
        self.comms = {"untuned": connect(name="untuned", tuning="")}
        for kind, inputs in KINDS.items():
            measured = _tune.measure(context, SIZES, inputs, with_nccl=False)
            self.comms[kind] = connect(name=kind, tuning=_tune.tuning_of(measured))
        self._reachable = {
            name: self.comms[name].empty(largest // 2, torch.bfloat16)
            for name in ("untuned", "registered")
        }
        self._registered, self._multicast = symmetric.empty(
            largest // 2, torch.bfloat16, context.device
        )
        self._vllm = vllm_peer.Vllm(context, self._registered)
        self._flashinfer = flashinfer_peer.FlashInfer(context, largest)

    def forms(self, x: Tensor) -> Forms:
        """A name has the library, the kind of input, and the library's settings."""
        registered = self._registered[: x.numel()].view_as(x)
        forms: Forms = {}
        for kind in KINDS:
            choices = {"untuned": ("untuned", "auto"), "tuned": (kind, "auto")}
            choices |= {algorithm: (kind, algorithm) for algorithm in ("one_shot", "two_shot")}
            for choice, (name, algorithm) in choices.items():
                given = x if kind == "ordinary" else self._reachable[name][: x.numel()].view_as(x)
                ours = functools.partial(
                    torch.ops.mylib.car_allreduce, given, algorithm=algorithm, group_name=name
                )
                forms[f"mylib/{kind}/{choice}"] = given, ours
        for peer, calls in [
            ("vLLM", self._vllm.allreduces(registered)),
            ("symm_mem", symmetric.allreduces(registered, self._multicast)),
        ]:
            for settings, call in calls.items():
                forms[f"{peer}/registered/{settings}"] = registered, call
                forms[f"{peer}/ordinary/{settings}"] = x, symmetric.after_copy(x, registered, call)
        forms["symm_mem/ordinary/one_shot_copy"] = x, symmetric.copying_allreduce(x, registered)
        # It has no registered inputs, so these count for both kinds.
        for settings, call in self._flashinfer.allreduces(x).items():
            forms[f"FlashInfer/any/{settings}"] = x, call
        return forms


def between_gemms(context: Context, forms: Forms, calls: int) -> dict[str, float]:
    """Each call sums one GEMM's product, and feeds the next. Their own time is taken off."""
    x = next(iter(forms.values()))[0]
    narrow, weight = x.new_zeros(len(x), INNER), x.new_zeros(x.shape[1], INNER)
    gate = common.gate_after_gemm(context)

    def layer(product: Tensor, call: Callable[[], Tensor]) -> None:
        torch.mm(narrow, weight.T, out=product)
        gate()
        torch.mm(call(), weight, out=narrow)

    forms = forms | {"alone": (x, lambda: x)}
    layer(*forms["alone"])
    times = common.race(
        {name: common.in_graph(functools.partial(layer, *forms[name]), calls) for name in forms}
    )
    alone = times.pop("alone")
    return {name: time - alone for name, time in times.items()}


def measure(context: Context, sizes: list[int], with_gemms: bool) -> dict[str, Any]:
    contenders = Contenders(context, max(sizes))
    times: dict[str, dict[int, dict[str, float]]] = {"back to back": {}}
    for size in sizes:
        shape = -1, min(WIDTH, size // 2)
        values, expected = (each.view(shape) for each in common.make_input(context, size))
        forms = contenders.forms(values.clone())
        for name, (given, call) in forms.items():
            given.copy_(values)
            common.verify(name, call(), expected)
        calls = common.calls_in_graph(size)
        timers = {name: common.in_graph(call, calls) for name, (_, call) in forms.items()}
        timers |= {
            f"floor/any/{name}": common.in_graph(call, calls)
            for name, call in common.copies_of(values).items()
        }
        times["back to back"][size] = common.race(timers)
        if with_gemms:
            times.setdefault("between GEMMs", {})[size] = between_gemms(
                context, forms, max(calls // 4, 2)
            )
    for comm in contenders.comms.values():
        comm.check()
    return {"where": common.where(context), "times": times, **context.comm.stats()}


def best(times: dict[str, float], library: str, kind: str) -> float:
    prefixes = f"{library}/{kind}/", f"{library}/any/"
    return min(time for name, time in times.items() if name.startswith(prefixes))


def print_span(
    what: str, ratios: dict[tuple[int, int], float], low: int, high: int, target: float
) -> None:
    chosen = [ratio for (_, size), ratio in ratios.items() if low <= size <= high]
    span = f"{common.size_name(low)} to {common.size_name(high)}"
    common.print_speedup(f"{span}, {what}", chosen, target)


def report(results: dict[int, dict[str, Any]], setting: str, kind: str) -> None:
    rows, untuned, tuned, of_torch, of_best = [], {}, {}, {}, []
    for world_size, result in results.items():
        for size, times in result["times"][setting].items():
            ours = [times[f"mylib/{kind}/{choice}"] for choice in ("untuned", "tuned")]
            of_best.append(best(times, "mylib", kind) / ours[1])
            theirs = [best(times, peer, kind) for peer in PEERS]
            untuned[world_size, size], tuned[world_size, size] = (
                min(theirs) / time for time in ours
            )
            of_torch[world_size, size] = theirs[-1] / ours[0]
            floor = best(times, "floor", kind) if setting == "back to back" else ""
            rows.append([world_size, common.size_name(size), *ours, *theirs, floor])
    print(f"\nMicroseconds a call, {setting}, on {kind} inputs\n")
    common.print_table(["W", "Size", "mylib", "mylib, tuned", *PEERS, "A copy"], rows)
    for which, ratios in [("untuned", untuned), ("tuned", tuned)]:
        for low, high, target in [(2 * KIB, 256 * KIB, 1.25), (MIB, 16 * MIB, 1.2)]:
            print_span(which, ratios, low, high, target)
        common.print_worst(f"Every point, {which}", list(ratios.values()), 0.97)
    common.print_worst("Tuned, beside our best algorithm", of_best, 0.95)
    if (setting, kind) == ("back to back", "registered"):
        for low, high, target in [(8 * KIB, 64 * KIB, 2.3), (MIB, 16 * MIB, 1.3)]:
            print_span("untuned, beside symm_mem", of_torch, low, high, target)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world-sizes", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4, 8])
    parser.add_argument("--no-gemms", action="store_true", help="only back to back")
    parser.add_argument(
        "--json", dest="json_file", type=Path, help="where to write the time of every form"
    )


def main(world_sizes: list[int], no_gemms: bool, json_file: Path | None) -> None:
    common.require_gpu()
    flashinfer_peer.build()
    vllm_peer.build()
    results = {}
    for world_size in world_sizes:
        with Ranks(world_size, env=symmetric.ENVIRONMENT) as ranks:
            result = ranks.run(measure, SIZES, not no_gemms, timeout=common.TIMEOUT)[0]
        print(f"W = {world_size}: {result['where']}", flush=True)
        results[world_size] = result
        if json_file:
            json_file.write_text(json.dumps({"version": 1, "world_sizes": results}))
    for setting in result["times"]:
        for kind in KINDS:
            report(results, setting, kind)
    common.print_workspace(max(each["workspace_bytes"] for each in results.values()), 128 * MIB)
