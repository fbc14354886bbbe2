"""Sends and receives."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mylib
from every_call import connect, error_of
from mylib.testing import Ranks, on_ranks
from reference import MOVED_DTYPES, allreduce, any_bits, assert_same_bytes, calls_of, random
from test_layouts import LAYOUTS, stored_as

send, recv_, sendrecv = (
    torch.ops.mylib.car_send,
    torch.ops.mylib.car_recv_,
    torch.ops.mylib.car_sendrecv,
)
DOOMED = {"group_name": "doomed"}


def test_schemas():
    assert [str(op.default._schema) for op in (send, recv_, sendrecv)] == [
        'mylib::car_send(Tensor input, int peer, *, str group_name="") -> ()',
        'mylib::car_recv_(Tensor(a!) output, int peer, *, str group_name="") -> ()',
        "mylib::car_sendrecv(Tensor input, int dst, int src, SymInt[] shape, *, "
        'str group_name="") -> Tensor',
    ]


@on_ranks(2)
def test_every_dtype_size_and_layout(ctx):
    messages = [any_bits((3, 5), dtype, 0) for dtype in MOVED_DTYPES]
    messages += [random(shape) for shape in [(), (0, 2), (32768,), (32769,), (701, 1001)]]
    for turn, values in enumerate(messages):
        layout = LAYOUTS[(turn + 2 * ctx.rank) % len(LAYOUTS)]
        if ctx.rank == turn % 2:
            send(x := stored_as(layout, values, ctx.device), 1 - ctx.rank)
            x.copy_(torch.zeros_like(values))
        else:
            recv_(x := stored_as(layout, torch.zeros_like(values), ctx.device), 1 - ctx.rank)
            assert_same_bytes(x, values)


@on_ranks(1, 2, 3, 4)
def test_rings_never_deadlock(ctx):
    for distance in range(ctx.world_size):
        dst, src = ((ctx.rank + step) % ctx.world_size for step in (distance, -distance))
        own, expected = (random((rank * 400_000 + 1,), seed=rank) for rank in (ctx.rank, src))
        assert_same_bytes(sendrecv(own.to(ctx.device), dst, src, expected.shape), expected)


@on_ranks(3)
def test_pairs_match_in_order_apart_from_the_collectives(ctx):
    x = torch.zeros(1, device=ctx.device)
    # NCCL connects at the first messages, whose calls in a group of three must mirror each other.
    if ctx.rank < 2:
        sendrecv(x, 1 - ctx.rank, 1 - ctx.rank, [1])
    for turn in range(30):
        if ctx.rank == 2:
            for peer in (turn % 2, 1 - turn % 2):
                recv_(x, peer)
                assert x.item() == 100 * peer + turn
        else:
            send(x.new_tensor([100.0 * ctx.rank + turn]), 2)
            # A sendrecv pairs up with a send and a receive.
            if ctx.rank == 0:
                assert sendrecv(x + turn, 1, 1, [1]).item() == turn
            else:
                recv_(x, 0)
                send(x, 0)
        assert allreduce(x.new_tensor(turn)) == 3 * turn


@on_ranks(3)
def test_a_pipeline_outlives_its_first_stage(ctx):
    comm = ctx.comm
    x = torch.full((3,), 7 * (ctx.rank == 0), device=ctx.device)
    if ctx.rank > 0:
        recv_(x, ctx.rank - 1)
    if ctx.rank < 2:
        time.sleep(0.2 * ctx.rank)
        send(x, ctx.rank + 1)
    comm.close()
    assert x.tolist() == [7, 7, 7]


@on_ranks(2)
def test_both_ends_hear_of_a_mismatch(ctx):
    for sent, received, (taken, given) in [
        (torch.ones(3), torch.ones(4), ["size=4", "size=3"]),
        (torch.ones(3).half(), torch.ones(3).bfloat16(), ["dtype=bfloat16", "dtype=float16"]),
        (torch.ones(3).char(), torch.ones(3).byte(), ["bytes of type 0", "bytes of type 1"]),
    ]:
        op, x = (send, sent) if ctx.rank == 0 else (recv_, received)
        with mylib.init(device=ctx.device, name="doomed") as comm:
            error = error_of(comm, lambda op=op, x=x: op(x.to(ctx.device), 1 - ctx.rank, **DOOMED))
            assert "ranks disagree" in error
            assert re.search(rf"rank 1 called recv\([^)]*{taken}", error)
            assert re.search(rf"rank 0 called send\([^)]*{given}", error)
            dist.barrier()


@pytest.mark.parametrize("op", ["car_send", "car_recv_"])
@on_ranks(2)
def test_a_call_that_nothing_matches(ctx, op):
    timeout = 4 if ctx.device.type == "cuda" else 1
    with connect(ctx, timeout=timeout) as comm:
        call = getattr(torch.ops.mylib, op)
        assert f"timed out after {timeout} s" in error_of(
            comm, lambda: call(torch.ones(1, device=ctx.device), 1 - ctx.rank, **DOOMED)
        )
        dist.barrier()


def wait_in_a_chain(ctx):
    dist.barrier()
    if ctx.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(ctx.comm, lambda: recv_(torch.ones(1, device=ctx.device), ctx.rank - 1))


def test_a_death_is_passed_down_a_chain_of_waits():
    with Ranks(3, placement="cpu") as ranks:
        errors = ranks.run(wait_in_a_chain, may_exit=[0], timeout=60)
    assert all("rank 0 has exited" in error for error in errors[1:])


@on_ranks(2)
def test_bad_arguments(ctx):
    comm = ctx.comm
    x, other = torch.ones(2, device=ctx.device), 1 - ctx.rank
    for message, op, arguments in [
        ("peer must be", send, (x, 2)),
        ("peer must be", recv_, (x, -1)),
        ("peer is this rank", send, (x, ctx.rank)),
        ("output has elements that share", recv_, (x[:1].expand(2), other)),
        ("dst must be", sendrecv, (x, 2, other, [2])),
        ("src must be", sendrecv, (x, other, 2, [2])),
        ("the other must be too", sendrecv, (x, other, ctx.rank, [2])),
        ("shape", sendrecv, (x, other, other, [-1])),
        ("shape", sendrecv, (x, ctx.rank, ctx.rank, [3])),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)
    assert torch.equal(sendrecv(x, other, other, [2]), x)
    if ctx.rank == 0:
        with pytest.raises(ValueError, match="peer"):
            send(x, 5)
    assert "disagree on which call" in error_of(comm, lambda: [send, recv_][ctx.rank](x, other))


@on_ranks(2)
def test_refusals_of_other_messages_do_not_cancel_out(ctx):
    comm = ctx.comm
    x, other = torch.ones(2, device=ctx.device), 1 - ctx.rank
    with pytest.raises(ValueError, match="input is not a dense"):
        send(x.to_sparse(), other)
    assert "disagree on which call" in error_of(comm, lambda: [send, recv_][ctx.rank](x, other))


@on_ranks(2, 3)
def test_a_message_follows_one_that_all_ranks_were_refused(ctx):
    x = torch.full((2,), 1.0 + ctx.rank, device=ctx.device)
    for refused in (send, recv_, send):
        with pytest.raises(ValueError, match="99"):
            refused(x, 99)
        if ctx.rank < 2:
            [send, recv_][ctx.rank](x, 1 - ctx.rank)
            assert x.tolist() == [1, 1]
            x += ctx.rank
    ctx.comm.check()


def weighted_by_peer(x, rank):
    if rank == 0:
        send(x, 1)
        return x.sin()
    recv_(factor := torch.empty_like(x), 0)
    return factor * x


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(2, timeout=600)
def test_compiled_checkpointing_receives_nothing_again(ctx, backend):
    before = calls_of(ctx.comm)
    torch._dynamo.reset()

    @torch.compile(fullgraph=True, backend=backend)
    def step(x, rank):
        return checkpoint(weighted_by_peer, x, rank, use_reentrant=False)

    for value in (10.0, 20.0):
        x = torch.full((2,), value - ctx.rank, device=ctx.device, requires_grad=True)
        step(x, ctx.rank).sum().backward()
        assert ctx.rank == 0 or x.grad.tolist() == [value] * 2
    assert calls_of(ctx.comm) - before == 2


@on_ranks(3)
def test_gradients(ctx):
    dst, src = (ctx.rank + 1) % 3, (ctx.rank - 1) % 3
    x = torch.ones(ctx.rank + 1, device=ctx.device, requires_grad=True)
    (sendrecv(x, dst, src, [src + 1]) * ctx.rank).sum().backward()
    assert x.grad.tolist() == [dst] * len(x)
    if ctx.rank == 0:
        send(x, 1)
    elif ctx.rank == 1:
        recv_(y := x[:1] * 5, 0)
        assert y.item() == 1
        with pytest.raises(RuntimeError, match="car_recv_ has no gradient"):
            y.backward()


def converse(x, y, rank):
    """Nothing but their order tells these calls apart."""
    if rank == 0:
        send(x, 1)
        send(x, 1)
        send(y, 1)
        recv_(x, 1)
        return sendrecv(y, 1, 1, x.shape)
    recv_(torch.empty_like(x), 0)
    recv_(y, 0)
    recv_(x, 0)
    send(y, 0)
    return sendrecv(x, 0, 0, x.shape)


@on_ranks(2, timeout=600)
def test_compiled_calls_keep_their_order(ctx):
    before = calls_of(ctx.comm)
    torch._dynamo.reset()
    x, y = (torch.full((3,), value + 10.0 * ctx.rank, device=ctx.device) for value in (1, 2))
    result = torch.compile(converse, fullgraph=True)(x, y, ctx.rank)
    assert [each[0].item() for each in (x, y, result)] == [[1, 2, 2], [2, 1, 2]][ctx.rank]
    assert calls_of(ctx.comm) - before == 5
