"""One call for each kernel, with its exact result, and a communicator for each route."""

import ctypes
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mylib
import reference_blocks
from groups import fall_into_step
from mylib import _tuning
from reference import allreduce, needs_gpu
from reference_tables import ops

ROUTES = {
    "default": {},
    "host": {"transport": "host"},
    "nccl": {"transport": "nccl"},
    "nccl_beside_heaps": {"max_bytes": 0},
    "across_hosts": {},
}
# These change only how a sum travels.
ROUTES_OF_SUMS = {
    "in_turns": {"tuning": _tuning.Tuning("cuda", "", [_tuning.Range(2**62, "push_in_turns")])},
    "nccl_window": {"max_bytes": 0, "nccl_window": True},
}


def has_nccl_windows():
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value >= 22907


def options_of(route):
    if route == "nccl_window" and not has_nccl_windows():
        pytest.skip("symmetric windows need NCCL 2.29.7")
    if route == "nccl_window" and "NCCL_HOSTID" in os.environ:
        pytest.skip("symmetric windows need NCCL's peer transport; see docs/testing.md")
    return (ROUTES | ROUTES_OF_SUMS)[route]


def connect(ctx, route="default", **options):
    hosts = {"MYLIB_HOST_ID": f"host{ctx.rank}"} if route == "across_hosts" else {}
    if options.get("timeout", 600) < 3:
        fall_into_step()
    with mock.patch.dict(os.environ, hosts):
        return mylib.init(device=ctx.device, name="doomed", **options_of(route), **options)


def on_route(route, *kinds):
    marks = () if route == "default" else needs_gpu
    return [pytest.param(route, kind, marks=marks, id=f"{route}-{kind}") for kind in kinds]


def _whole(comm, shape, rank):
    """Small, so that sums are exact in any order, and in bfloat16."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count, device=comm.device) * (rank + 2) + rank) % 29 + 1).view(shape)


def _sum(comm, more, count, dtype=torch.float32, **options):
    xs = [_whole(comm, [count + more], rank).to(dtype) for rank in range(comm.world_size)]
    return functools.partial(allreduce, xs[comm.rank], **options, group_name=comm.name), sum(xs)


def _lookup(comm, more, count, width, bags=False):
    table = _whole(comm, [2 * comm.world_size, width], 0).float()
    indices = torch.arange(count + more, device=comm.device) % len(table)
    offsets = [torch.arange(len(indices), device=comm.device)] if bags else []
    arguments = table.chunk(comm.world_size)[comm.rank], indices, *offsets, 2 * comm.rank
    op = ops.car_embedding_bag if bags else ops.car_embedding
    return functools.partial(op, *arguments, len(table), group_name=comm.name), table[indices]


def _sparse(comm, more):
    table = _whole(comm, [5 * comm.world_size, 8 + more], 0).float()
    own = torch.arange(5, device=comm.device) + 5 * comm.rank
    arguments = own, table[own], len(table)
    return lambda: ops.car_sparse_allreduce(*arguments, group_name=comm.name)[1], table


def _norm(comm, more, rows, width, fp8=False, static=False, dtype=torch.float32):
    """The sums are 4 or -4, so that the norm is exact. All outputs are joined."""
    shape = [rows + more, width]
    signs = (_whole(comm, shape, 0) % 2 * 2 - 1).float()
    xs = [_whole(comm, shape, rank).float() for rank in range(comm.world_size)]
    weight = 448 / 2.0 ** (torch.arange(width, device=comm.device) % 8)
    arguments = *(each.to(dtype) for each in (xs[comm.rank], 4 * signs - sum(xs), weight)), 0.0
    op = ops.car_allreduce_rmsnorm_fp8 if fp8 else ops.car_allreduce_rmsnorm
    scale = {"scale": torch.ones(1, device=comm.device)} if static else {}

    def call():
        outputs = op(*arguments, **scale, group_name=comm.name)
        return torch.cat([output.float().expand(shape[0], -1) for output in outputs], 1)

    return call, torch.cat([signs * weight, *[signs[:, :1].abs()] * fp8, 4 * signs], 1)


def _block_norm(comm, more, rows, format):
    """The norm is 1, and all outputs are joined, as the values that they stand for."""
    x = torch.ones(rows + more, 4096, dtype=torch.bfloat16, device=comm.device)
    arguments = x, x * (4 - comm.world_size), x[0], 0.0

    def call():
        codes, scales, *others = ops.car_allreduce_rmsnorm_quant(
            *arguments, format=format, keep_normed=True, group_name=comm.name
        )
        return torch.cat([reference_blocks.dequantize(codes, scales, format), *others], 1)

    return call, torch.cat([x, 4 * x, x], 1).float()


def _experts(comm, more, tokens, normed=False):
    """The sums are 4 or -4."""
    outputs = torch.tensor([[1], [-1]], dtype=torch.bfloat16, device=comm.device).repeat(1, 4096)
    rows = _whole(comm, [tokens + more, 1], 0) % 2
    signs = outputs[rows[:, 0]]
    shared = signs * (4 - comm.world_size) if comm.rank == 0 else None
    arguments, name = (outputs, rows, torch.ones_like(rows).float(), shared), comm.name

    def call():
        if normed:
            norm = None, outputs[0], 0.0
            return torch.cat(ops.car_moe_allreduce_rmsnorm(*arguments, *norm, group_name=name), 1)
        return ops.car_moe_allreduce(*arguments, group_name=name)

    return call, torch.cat([signs] * normed + [4 * signs], 1)


def _linear(comm, more, rows, width):
    ranks = range(comm.world_size)
    xs = [_whole(comm, [rows + more, 4], rank).float() for rank in ranks]
    weights = [_whole(comm, [width, 4], rank).float() for rank in ranks]
    call = functools.partial(
        ops.car_linear, xs[comm.rank], weights[comm.rank], group_name=comm.name
    )
    return call, sum(x @ weight.T for x, weight in zip(xs, weights, strict=True))


def _linear_norm(comm, more, rows, width):
    """The weight is in int4, and the sums are 4 or -4. Both outputs are joined."""
    ranks, shape = range(comm.world_size), [rows + more, width]
    # Each row of the input has a single 1, so that the sums are exact in bfloat16.
    x = torch.eye(128, device=comm.device)[torch.arange(shape[0], device=comm.device) % 128]
    codes = [_whole(comm, [width, 128], rank) % 16 for rank in ranks]
    packed = (codes[comm.rank][:, 0::2] + 16 * codes[comm.rank][:, 1::2]).to(torch.uint8)
    signs = _whole(comm, shape, 0) % 2 * 2 - 1
    residual = (4 * signs - x @ (sum(codes) - 3 * comm.world_size).float().T).bfloat16()
    scale = residual.new_tensor([1, 3]).expand(width, 1, 2)
    arguments = x.bfloat16(), packed, residual, residual.new_ones(width), 0.0, None, scale

    def call():
        options = {"weight_format": "int4", "group_name": comm.name}
        return torch.cat(ops.car_linear_rmsnorm(*arguments, **options), 1).float()

    return call, torch.cat([signs, 4 * signs], 1).float()


def _moved(comm, more, op, width, uneven=False, **options):
    """The parts are columns, but in an all-to-all rows."""
    ranks = range(comm.world_size)
    xs = [
        _whole(comm, [comm.world_size, (width + more) * comm.world_size], r).float() for r in ranks
    ]
    if op == "alltoall":
        arguments = [[1] * comm.world_size] * uneven
        expected = torch.stack([x[comm.rank] for x in xs])
    else:
        arguments, options["dim"] = [comm.world_size], 1
        expected = (
            sum(xs).chunk(comm.world_size, 1)[comm.rank]
            if op == "reducescatter"
            else torch.cat(xs, 1)
        )
    call = functools.partial(
        getattr(ops, f"car_{op}"), xs[comm.rank], *arguments, **options, group_name=comm.name
    )
    return call, expected


def _batches(comm, more, op):
    """The last rank owns the first table, and so on. Each sample looks up row 1 of every table."""
    ranks, batch, name = range(comm.world_size), 3 + more, {"group_name": comm.name}
    placement = [batch] * len(ranks), list(reversed(ranks))
    ones = torch.ones(batch * len(ranks), dtype=torch.int64, device=comm.device)
    tables = [_whole(comm, [2, 8], rank).float() for rank in ranks]
    if op == "jagged":
        arguments = ones, ones, ones.float(), *placement, [2] * len(ranks), len(ones)
        return lambda: ops.car_jagged_alltoall(*arguments, **name)[2], ones.float()
    own, offsets = tables[comm.rank], torch.arange(len(ones) + 1, device=comm.device)
    arguments = [own[ones]] if op == "alltoall" else [[own], ones, offsets]
    operator = getattr(ops, f"car_pooled_{op}")
    call = functools.partial(operator, *arguments, *placement, [8] * len(ranks), **name)
    return call, torch.cat([table[1] for table in reversed(tables)]).repeat(batch, 1)


KINDS = {
    "push": functools.partial(_sum, count=1000),
    "pull": functools.partial(_sum, count=1000, dtype=torch.int32),
    "push_two_shot": functools.partial(_sum, count=30_000, algorithm="two_shot"),
    "two_shot": functools.partial(_sum, count=200_000, dtype=torch.int32, algorithm="two_shot"),
    "chunks": functools.partial(_sum, count=4_500_000, algorithm="two_shot"),
    "streamed": functools.partial(_sum, count=5000, codec="bf16"),
    "lossless": functools.partial(_sum, count=90_000, dtype=torch.bfloat16, codec="lossless"),
    "staged": functools.partial(_sum, count=5000, codec="bf16", algorithm="one_shot"),
    "push_lookup": functools.partial(_lookup, count=9, width=64),
    "lookup_chunks": functools.partial(_lookup, count=1100, width=4001),
    "bags": functools.partial(_lookup, count=50, width=64, bags=True),
    "bag_chunks": functools.partial(_lookup, count=1100, width=4001, bags=True),
    "sparse": _sparse,
    "norm": functools.partial(_norm, rows=3, width=4096),
    "plain_norm": functools.partial(_norm, rows=3, width=4096, dtype=torch.bfloat16),
    "norm_in_teams": functools.partial(_norm, rows=1, width=8192),
    "norm_two_shot": functools.partial(_norm, rows=30, width=4096, fp8=True),
    "norm_chunks": functools.partial(_norm, rows=1100, width=4096, fp8=True),
    "staged_norm": functools.partial(_norm, rows=3, width=1001, fp8=True),
    "static_norm": functools.partial(_norm, rows=3, width=512, fp8=True, static=True),
    "staged_static_norm": functools.partial(_norm, rows=3, width=511, fp8=True, static=True),
    "block_norm": functools.partial(_block_norm, rows=3, format="mxfp4"),
    "long_block_norm": functools.partial(_block_norm, rows=300, format="mxfp8"),
    "experts": functools.partial(_experts, tokens=3),
    "experts_norm": functools.partial(_experts, tokens=3, normed=True),
    "pulled_experts": functools.partial(_experts, tokens=1100, normed=True),
    "linear": functools.partial(_linear, rows=3, width=100),
    "linear_chunks": functools.partial(_linear, rows=1100, width=4096),
    "linear_norm": functools.partial(_linear_norm, rows=3, width=512),
    "linear_norm_chunks": functools.partial(_linear_norm, rows=1100, width=4096),
    "push_gather": functools.partial(_moved, op="allgather", width=12),
    "push_scatter": functools.partial(_moved, op="reducescatter", width=101),
    "coded_gather": functools.partial(_moved, op="allgather", width=12, codec="bf16"),
    "staged_scatter": functools.partial(_moved, op="reducescatter", width=12, codec="bf16"),
    "scatter_chunks": functools.partial(_moved, op="reducescatter", width=150_000),
    "uneven_alltoall": functools.partial(_moved, op="alltoall", width=1000, uneven=True),
    "streamed_alltoall": functools.partial(_moved, op="alltoall", width=140_000, uneven=True),
    "jagged": functools.partial(_batches, op="jagged"),
    "pooled": functools.partial(_batches, op="alltoall"),
    "pooled_lookup": functools.partial(_batches, op="lookup"),
}


def prepare(comm, kind, more=0):
    """The call, and its result. `more` makes it a little larger."""
    return KINDS[kind](comm, more)


def is_poisoned(result):
    has_nan = result.is_floating_point() or result.is_complex()
    return bool((result.isnan() if has_nan else result == 0).all())


def error_of(comm, call):
    """The call must fail: it returns nothing but poison, and the communicator stays failed."""
    try:
        result = call()
    except RuntimeError:
        pass
    else:
        assert comm.device.type == "cuda"
        assert result is None or is_poisoned(result)
    with pytest.raises(RuntimeError) as first:
        comm.check()
    with pytest.raises(RuntimeError) as later:
        call()
    assert str(later.value) == str(first.value)
    return str(first.value)


def errors_of(comm, call):
    """Every rank's. Over NCCL, some may hear only that another has given up."""
    errors = [None] * comm.world_size
    dist.all_gather_object(errors, error_of(comm, call))
    return errors
