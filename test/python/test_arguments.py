"""Bad arguments are named, and nothing is sent."""

import pytest
import torch

import mylib
from mylib.testing import on_ranks
from reference import allreduce, allreduce_

OPTIONS = 'Tensor? bias=None, *, str op="sum", str codec="none", str algorithm="auto"'


def test_schemas():
    assert str(allreduce.default._schema) == (
        f'mylib::car_allreduce(Tensor input, {OPTIONS}, str group_name="") -> Tensor'
    )
    assert str(allreduce_.default._schema) == (
        f'mylib::car_allreduce_(Tensor(a!) input, {OPTIONS}, str group_name="") -> ()'
    )


def test_a_call_before_init():
    with pytest.raises(RuntimeError, match=r"call mylib\.init first"):
        allreduce(torch.ones(1), group_name="never made")
    with pytest.raises(RuntimeError, match="init_process_group"):
        mylib.init()


@on_ranks(2)
def test_refusals_on_all_ranks_leave_it_usable(ctx):
    x = torch.ones(2, 3, device=ctx.device)
    refusals = [
        ({"input": x.to(torch.uint8)}, "input has a dtype.*float32"),
        ({"input": x.bool()}, "input has a dtype"),
        ({"input": x.to_sparse()}, "input is not a dense"),
        ({"input": x.int(), "op": "avg"}, "op 'avg' needs a floating"),
        ({"bias": x.half()}, "bias has dtype float16"),
        ({"bias": x[:, 0]}, r"bias has shape \[2\].*\[2, 3\].*\[3\]"),
        ({"bias": x[:1]}, "bias has shape"),
        ({"bias": x.to("meta")}, "bias is on an unsupported device"),
        ({"op": "product"}, "op 'product'.*'sum', 'avg', 'max', 'min'"),
        ({"algorithm": "ring"}, "algorithm 'ring'.*'two_shot'"),
        ({"codec": "int3"}, "codec 'int3'.*'none', 'bf16', 'fp8', 'int8', 'int6', 'int4'"),
        ({"codec": "int8", "input": x.int()}, "codec 'int8' needs a floating dtype"),
        ({"codec": "fp8", "op": "max"}, "codec 'fp8' is for op 'sum' and 'avg'"),
        ({"codec": "bf16", "op": "min"}, "codec 'bf16' is for op 'sum' and 'avg'"),
        ({"group_name": "nobody"}, "group_name 'nobody' is unknown.*mylib.init"),
    ]
    if x.is_cuda:
        refusals += [({"input": x.cpu()}, "input is on cpu"), ({"bias": x.cpu()}, "bias is on cpu")]
    else:
        refusals += [({"algorithm": "nccl"}, "algorithm 'nccl' is not available")]
    before = ctx.comm.stats()
    for operator in (allreduce, allreduce_):
        for arguments, message in refusals:
            with pytest.raises(ValueError, match=message):
                operator(**{"input": x} | arguments)
    for overlapping in (x[:1].expand(2, 3), x.flatten().unfold(0, 2, 1)):
        with pytest.raises(ValueError, match="input has elements that share memory"):
            allreduce_(overlapping)
    assert ctx.comm.stats()["calls"] == before["calls"]
    assert (allreduce(input=x, bias=x[0], op="sum", group_name=ctx.comm.name) == 3).all()


@on_ranks(2)
def test_a_call_after_close(ctx):
    comm = mylib.init(device=ctx.device, name="closed")
    comm.close()
    comm.close()
    x = torch.ones(1, device=ctx.device)
    for call in (
        lambda: allreduce(x, group_name="closed"),
        lambda: comm.empty(1, torch.float32),
        lambda: comm.explain(x),
        comm.check,
    ):
        with pytest.raises(RuntimeError, match=r"is closed; call mylib\.init again"):
            call()


@on_ranks(2)
def test_a_bad_argument_of_init_on_one_rank_fails_all(ctx):
    for name, value in [
        ("timeout", 0),
        ("timeout", "long"),
        ("max_bytes", -1),
        ("deterministic", "yes"),
        ("transport", "pigeon"),
        ("device", "meta"),
        ("device", "cuda:99"),
        ("name", ctx.comm.name),
    ]:
        bad = {name: value} if ctx.rank == 1 else {}
        with pytest.raises(ValueError if bad else RuntimeError, match=name):
            mylib.init(**{"device": ctx.device, "name": "other"} | bad)
    with pytest.raises(ValueError, match="disagree on deterministic"):
        mylib.init(device=ctx.device, name="other", deterministic=ctx.rank == 0)
    with mylib.init(device=ctx.device, name="other"):
        assert allreduce(torch.ones(1, device=ctx.device), group_name="other") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0}, "store needs rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank 2"),
        ({"rank": 0, "world_size": 0}, "world_size"),
        ({"rank": 0, "world_size": 1, "transport": "p2p"}, "transport 'p2p' is for GPUs"),
    ],
)
def test_bad_arguments_with_a_store(arguments, message):
    with pytest.raises(ValueError, match=message):
        mylib.init(device="cpu", store=torch.distributed.HashStore(), **arguments)
