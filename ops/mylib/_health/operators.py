"""Each operator against plain torch. The soak adds other sizes, dtypes and options."""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from mylib import _timing
from mylib._health.report import REPORT_A_BUG, Report
from mylib._native import public
from mylib._timing import KIB, MIB
from mylib.testing import Context

_SIZES = [8 * KIB, 128 * KIB, MIB, 8 * MIB, 64 * MIB]
_WIDTH = 256
_EPS = 1e-5

# An operator's name, its result, the right one, and the relative error that it may have.
Outcomes = Iterator[tuple[str, Tensor, Tensor, float]]


def check_operators(context: Context, options: argparse.Namespace) -> Report:
    report = Report()
    generator = torch.Generator().manual_seed(0)
    shape = context.world_size, 4 * context.world_size, _WIDTH
    # Whole numbers, whose sums are exact in any order.
    xs = torch.randint(-8, 9, shape, generator=generator).float().to(context.device)
    for outcomes in (_sums, _sums_by_size, _lookups, _batches, _moves, _messages):
        for name, result, expected, tolerance in outcomes(context, xs):
            context.comm.check()
            right = result.shape == expected.shape and torch.allclose(
                result, expected, rtol=tolerance, atol=tolerance / 100
            )
            label = name if right else f"{name} on rank {context.rank}"
            report.note("Operators", label, "right" if right else "WRONG")
            if not right:
                report.problem(f"{name} gave a wrong result on rank {context.rank}", REPORT_A_BUG)
    return report


def _sums(context: Context, xs: Tensor) -> Outcomes:
    x, total = xs[context.rank], xs.sum(0)
    yield "car_allreduce", public.car_allreduce(x, xs[0, 0]), total + xs[0, 0], 0
    public.car_allreduce_(largest := x.clone(), op="max")
    yield "car_allreduce_", largest, xs.amax(0), 0
    yield "car_linear", public.car_linear(x, x), (xs[:, :, None] * xs[:, None]).sum((0, 3)), 0

    arguments = x, xs[0], xs[0, 1], _EPS
    normed = torch.nn.functional.rms_norm(total + xs[0], [_WIDTH], xs[0, 1], _EPS)
    yield "car_allreduce_rmsnorm", public.car_allreduce_rmsnorm(*arguments)[0], normed, 1e-5
    codes, scales, _ = public.car_allreduce_rmsnorm_fp8(*arguments)
    yield "car_allreduce_rmsnorm_fp8", codes.float() * scales, normed, 2**-3

    codes, powers, *_ = public.car_allreduce_rmsnorm_quant(*arguments, format="mxfp8")
    scales = (powers.float() - 127).exp2().repeat_interleave(32, 1)
    yield "car_allreduce_rmsnorm_quant", codes.float() * scales, normed, 2**-3

    # Each token takes its own row twice.
    rows = torch.arange(len(x), device=x.device)[:, None].expand(-1, 2)
    experts = x.half(), rows, torch.full_like(x[:, :2], 0.5), None
    yield "car_moe_allreduce", public.car_moe_allreduce(*experts), total.half(), 0
    fused, _ = public.car_moe_allreduce_rmsnorm(*experts, xs[0].half(), xs[0, 1].half(), _EPS)
    yield "car_moe_allreduce_rmsnorm", fused.float(), normed, 2**-10

    identity = torch.eye(_WIDTH, device=x.device)
    fused, _ = public.car_linear_rmsnorm(x, identity, *arguments[1:])
    yield "car_linear_rmsnorm", fused, normed, 1e-5
    # The activation leaves so large a gate as it is.
    gated = torch.cat([torch.full_like(x, 64), x / 64], 1).half()
    yield (
        "car_linear",
        public.car_linear(gated, identity.half(), activation="silu_mul"),
        total.half(),
        0,
    )
    codes, scale = xs[0].to(torch.float8_e4m3fn), x.new_ones(1)
    local = public.car_local_linear(x.half(), codes, None, scale, weight_format="fp8")
    yield "car_local_linear", local, (x[:, None] * xs[0]).sum(2).half(), 0

    codes = public.car_encode(x / 3, "bf16")
    yield "car_encode", codes, (x / 3).bfloat16().view(-1).view(torch.uint8), 0
    yield "car_decode", public.car_decode(codes, "bf16", x.shape), (x / 3).bfloat16().float(), 0


def sizes_for(context: Context) -> list[int]:
    return _SIZES if context.device.type == "cuda" else _SIZES[:3]


def _sums_by_size(context: Context, xs: Tensor) -> Outcomes:
    """Between them they take every route, eagerly and in a graph."""
    for size in sizes_for(context):
        x, total = _timing.make_input(context, size)
        yield "car_allreduce", public.car_allreduce(x), total, 0
        if x.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = public.car_allreduce(x)
            x.neg_()
            graph.replay()
            yield "car_allreduce", result, -total, 0


def _lookups(context: Context, xs: Tensor) -> Outcomes:
    shard, table = xs[context.rank], xs.flatten(0, 1)
    first, rows = context.rank * len(shard), len(table)
    indices = torch.arange(rows, device=xs.device).flip(0)
    offsets = torch.arange(0, rows + 1, 2, device=xs.device)
    bags = table[indices].view(-1, 2, _WIDTH).sum(1)
    yield "car_embedding", public.car_embedding(shard, indices, first, rows), table[indices], 0
    pooled = public.car_embedding_bag(shard, indices, offsets[:-1], first, rows)
    yield "car_embedding_bag", pooled, bags, 0
    pooled = public.car_embedding_bags([shard] * 2, indices, offsets, [first] * 2, [rows] * 2)
    yield "car_embedding_bags", pooled, torch.cat(bags.chunk(2), 1), 0
    _, sums = public.car_sparse_allreduce(indices[: len(shard)], shard, rows)
    yield "car_sparse_allreduce", sums, xs.sum(0).flip(0), 0


def _batches(context: Context, xs: Tensor) -> Outcomes:
    """Each rank owns one table, and each bag has one index."""
    ranks, rows = range(context.world_size), xs.shape[1]
    chosen = (torch.arange(len(xs) * 3, device=xs.device) + context.rank) % rows
    placement, dims = ([3] * len(xs), list(ranks)), [_WIDTH] * len(xs)
    offsets, indices, _ = public.car_jagged_alltoall(
        torch.ones_like(chosen), chosen, None, *placement, [rows] * len(xs), len(chosen)
    )
    own = [(3 * context.rank + sample + rank) % rows for rank in ranks for sample in range(3)]
    yield "car_jagged_alltoall", indices, indices.new_tensor(own), 0
    table = xs[context.rank]
    sums = torch.cat([x[part] for x, part in zip(xs, chosen.split(3), strict=True)], 1)
    yield "car_pooled_alltoall", public.car_pooled_alltoall(table[own], *placement, dims), sums, 0
    looked_up = public.car_pooled_lookup([table], indices, offsets, *placement, dims)
    yield "car_pooled_lookup", looked_up, sums, 0


def _moves(context: Context, xs: Tensor) -> Outcomes:
    x, ranks = xs[context.rank], context.world_size
    parts = xs.chunk(ranks, 1)[context.rank]
    yield "car_reducescatter", public.car_reducescatter(x, ranks), parts.sum(0), 0
    yield "car_allgather", public.car_allgather(x, ranks), xs.flatten(0, 1), 0
    yield "car_alltoall", public.car_alltoall(x), parts.flatten(0, 1), 0
    public.car_broadcast_(copy := x.clone(), ranks - 1)
    yield "car_broadcast_", copy, xs[-1], 0


def _messages(context: Context, xs: Tensor) -> Outcomes:
    x, rank, ranks = xs[context.rank], context.rank, context.world_size
    try:
        passed = public.car_sendrecv(x, (rank + 1) % ranks, (rank - 1) % ranks, x.shape)
    except ValueError:
        # There is no NCCL, of which `check_nccl` warns.
        return
    yield "car_sendrecv", passed, xs[rank - 1], 0
    if rank % 2 == 0 and rank + 1 < ranks:
        public.car_send(x, rank + 1)
    elif rank % 2 == 1:
        public.car_recv_(received := torch.empty_like(x), rank - 1)
        yield "car_send, car_recv_", received, xs[rank - 1], 0
