"""How the ranks reach each other. Each function is collective, and gives one rank's findings."""

import argparse
import re
import socket
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import mylib
from mylib import _commands, _timing, _torch_private
from mylib._health import machine
from mylib._health.report import REPORT_A_BUG, Report
from mylib._native import public
from mylib._timing import KIB, MIB
from mylib.testing import Context

_SIZES = [4 * KIB, 64 * KIB, 512 * KIB, 4 * MIB, 64 * MIB]
_PAIRS = "Writes between ranks"
_PEER_SECONDS = 60


def list_ranks(context: Context, options: argparse.Namespace) -> Report:
    report = Report()
    place = "the CPU"
    if context.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(context.device)
        place = f"{context.device}, {gpu.name}, sm_{gpu.major}{gpu.minor}, GPU-{gpu.uuid}"
    elif torch.cuda.device_count() > 0 and dist.is_torchelastic_launched():
        report.problem(
            "the ranks ran on the CPU, so no GPU was checked",
            "Give each rank a GPU of its own, on every host.",
        )
    report.note("Ranks", "Group", f"{context.comm.hardware} ({context.placement})")
    report.note("Ranks", f"Rank {context.rank}", f"{socket.gethostname()}, {place}")
    if len(installed := sorted(set(_commands.gathered(machine.versions())))) > 1:
        report.warn(f"the ranks have {' and '.join(installed)}", "Install the same on all hosts.")
    return report


def check_pairs(context: Context, options: argparse.Namespace) -> Report:
    report, ranks, own = Report(), context.world_size, context.rank
    places = torch.arange(1024, device=context.device)

    def part(sender: int, receiver: int) -> torch.Tensor:
        return (places * ranks + sender) * ranks + receiver

    parts = public.car_alltoall(torch.stack([part(own, peer) for peer in range(ranks)]))
    context.comm.check()
    wrong = [peer for peer in range(ranks) if not torch.equal(parts[peer], part(peer, own))]
    for peer in wrong:
        report.problem(f"data from rank {peer} reached rank {own} changed", REPORT_A_BUG)
    report.note(_PAIRS, f"To rank {own}", f"verified from {ranks - len(wrong)} of {ranks} ranks")
    if context.device.type == "cuda" and ranks > 1 and "peer memory" not in context.comm.hardware:
        _try_peer_memory(context, report)
    return report


def _try_peer_memory(context: Context, report: Report) -> None:
    """The group has none, so this finds the pairs that are at fault. `init` writes and verifies."""
    hosts = _commands.gathered(socket.gethostname())
    own, ranks, reasons = context.rank, context.world_size, {}
    # A rank has one partner in each round.
    for turn in range(ranks):
        peer = (turn - own) % ranks
        if peer != own and hosts[peer] == hosts[own]:
            name = f"{min(own, peer)} and {max(own, peer)}"
            reasons[name] = _why_no_peer_memory(context, name, rank=int(own > peer))
            report.note(_PAIRS, f"Peer memory of {name}", reasons[name] or "verified")
        dist.barrier()
    lacking = {name for each in _commands.gathered(reasons) for name in each if each[name]}
    if lacking:
        report.warn(
            f"these ranks have no peer memory, so calls are slower: {', '.join(sorted(lacking))}",
            "They need peer access, without MIG or PCIe ACS, and one network namespace.",
        )


def _why_no_peer_memory(context: Context, name: str, rank: int) -> str:
    try:
        mylib.init(
            store=_torch_private.store_of_world(),
            rank=rank,
            world_size=2,
            name=name,
            device=context.device,
            transport="p2p",
            timeout=_PEER_SECONDS,
            tuning="",
        ).close()
    except RuntimeError as error:
        return str(error)
    return ""


def check_nccl(context: Context, options: argparse.Namespace) -> Report:
    report = Report()
    if context.device.type == "cpu" or context.world_size == 1:
        return report
    x, expected = _timing.make_input(context, 64 * KIB)
    try:
        result = public.car_allreduce(x, algorithm="nccl")
    except ValueError as error:
        report.warn(
            f"large messages stay with the custom kernels, and car_send fails: {error}",
            "Run again with NCCL_DEBUG=INFO, and use a torch that has NCCL 2.18 or later.",
        )
        return report
    context.comm.check()
    if not torch.equal(result, expected):
        report.problem("NCCL gave a wrong sum", "Run nccl-tests, and check the PCIe ACS settings.")
    copies = sorted(set(re.findall(r"/\S*/libnccl\.so\S*", Path("/proc/self/maps").read_text())))
    report.note("NCCL", "torch's version", ".".join(map(str, torch.cuda.nccl.version())))
    report.note("NCCL", "Loaded from", ", ".join(copies) or "within torch")
    if len(copies) > 1:
        report.warn(
            f"this process has {len(copies)} copies of NCCL",
            "Take the other out of LD_PRELOAD and LD_LIBRARY_PATH.",
        )
    return report


def list_routes(context: Context, options: argparse.Namespace) -> Report:
    report = Report()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        comm = mylib.init(
            device=context.device, name="routes", tuning=options.tuning, timeout=_PEER_SECONDS
        )
    for warning in warned:
        report.warn(str(warning.message), "Run `python -m mylib tune`.")
    with comm:
        element = torch.empty(1, dtype=torch.bfloat16, device=context.device)
        for size in _SIZES:
            plan = comm.explain(element.expand(size // element.nbytes))
            way = f"{plan.route}, {plan.kernel or plan.algorithm}: {plan.reason}"
            report.note("Routes of a bfloat16 sum", _timing.size_name(size), way)
    return report


CHECKS = {"ranks": list_ranks, "pairs": check_pairs, "nccl": check_nccl, "routes": list_routes}
