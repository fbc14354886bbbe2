"""Torch's own parallel wrappers on the "car" backend, beside gloo or NCCL."""

import copy
import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import mylib
import reference
import reference_codec
from groups import group_of, operators_run, profiled_group, usual_backend, world_of
from mylib.testing import Ranks, on_ranks


def network(ctx):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.LayerNorm(8), nn.Linear(8, 6)]
    return nn.Sequential(*layers).to(ctx.device)


def batch(ctx, seed):
    return reference.random((4, 8), seed=seed).to(ctx.device)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def trained(model, batch_of, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch_of(step)).square().mean().backward()
        optimizer.step()
    return [whole(parameter.detach()) for parameter in model.parameters()]


def own_batches(ctx):
    return lambda step: batch(ctx, 10 * step + ctx.rank)


def all_batches(ctx):
    return lambda step: torch.cat([batch(ctx, 10 * step + rank) for rank in range(ctx.world_size)])


def mesh_of(ctx, group):
    """DTensor's caches would take it for an equal one, whose group is gone, but for its name."""
    return dist.DeviceMesh.from_group(group, ctx.device.type, mesh_dim_names=(group.group_name,))


def ddp(ctx, group):
    model = DistributedDataParallel(network(ctx), process_group=group, bucket_cap_mb=1e-4)
    return trained(model, own_batches(ctx))


def ddp_with_power_sgd(ctx, group):
    model = DistributedDataParallel(network(ctx), process_group=group)
    state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return trained(model, own_batches(ctx))


def sharded(ctx, mesh):
    from torch.distributed.fsdp import fully_shard

    model = network(ctx)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp(ctx, group):
    return trained(sharded(ctx, mesh_of(ctx, group)), own_batches(ctx))


def tensor_parallel(ctx, group):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(ctx), mesh_of(ctx, group), plan)
    return trained(model, all_batches(ctx))


def on_both_backends(ctx, run):
    with group_of(usual_backend(ctx)) as group:
        expected = run(group)
    with profiled_group(ctx) as (group, names):
        result = run(group)
    torch.testing.assert_close(result, expected)
    return result, names


@pytest.mark.parametrize(
    ("train", "operator"),
    [(ddp, "allreduce_"), (fsdp, "reducescatter"), (tensor_parallel, "allreduce_")],
)
@on_ranks(2)
def test_training_equals_that_of_one_process(ctx, train, operator):
    result, names = on_both_backends(ctx, functools.partial(train, ctx))
    torch.testing.assert_close(result, trained(network(ctx), all_batches(ctx)))
    assert f"mylib::car_{operator}" in names
    assert not names & {"gloo:all_reduce", "nccl:all_reduce"}


@on_ranks(2)
def test_a_hook_of_torch_that_makes_calls_in_callbacks(ctx):
    _, names = on_both_backends(ctx, functools.partial(ddp_with_power_sgd, ctx))
    assert "mylib::car_allreduce_" in names


def ddp_with_uneven_inputs(ctx, group):
    model = DistributedDataParallel(network(ctx), process_group=group, bucket_cap_mb=1e-4)
    with model.join():
        trained(model, own_batches(ctx), steps=2 + 2 * ctx.rank)
    return [parameter.detach() for parameter in model.parameters()]


def ddp_that_counts_the_ranks_still_training(ctx, group):
    """Only DDP's C++ holds the work of that count by the time of the backward."""
    model = DistributedDataParallel(network(ctx), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join(divide_by_initial_world_size=False):
        for step in range(2 + ctx.rank):
            optimizer.zero_grad()
            loss = model(own_batches(ctx)(step)).square().mean()
            time.sleep(0.05)
            loss.backward()
            optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


class Experts(nn.Module):
    """Each rank uses one, and none uses the last."""

    def __init__(self, ctx):
        super().__init__()
        self.chosen = ctx.rank
        self.experts = nn.ModuleList(network(ctx) for _ in range(ctx.world_size + 1))

    def forward(self, x):
        return self.experts[self.chosen](x)


def ddp_with_unused_parameters(ctx, group):
    model = DistributedDataParallel(Experts(ctx), process_group=group, find_unused_parameters=True)
    return trained(model, own_batches(ctx))


def ddp_with_a_static_graph(ctx, group):
    model = DistributedDataParallel(Experts(ctx), process_group=group, static_graph=True)
    return trained(model, own_batches(ctx))


@pytest.mark.parametrize(
    "train",
    [
        ddp_with_uneven_inputs,
        ddp_that_counts_the_ranks_still_training,
        ddp_with_unused_parameters,
        ddp_with_a_static_graph,
    ],
)
@on_ranks(2)
def test_ranks_that_do_different_work(ctx, train):
    _, names = on_both_backends(ctx, functools.partial(train, ctx))
    assert "mylib::car_allreduce_" in names


def own_stage(ctx, model):
    return model[2:] if ctx.rank else model[:2]


def pipeline(ctx, group):
    from torch.distributed import pipelining

    part = own_stage(ctx, network(ctx))
    stage = pipelining.PipelineStage(part, ctx.rank, ctx.world_size, ctx.device, group=group)
    schedule = pipelining.Schedule1F1B(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    if ctx.rank == 0:
        schedule.step(batch(ctx, 0))
    else:
        schedule.step(target=batch(ctx, 1)[:, :6])
    return [parameter.grad for parameter in part.parameters()]


@on_ranks(2)
def test_a_pipeline_has_the_gradients_of_one_process(ctx):
    model = network(ctx)
    nn.functional.mse_loss(model(batch(ctx, 0)), batch(ctx, 1)[:, :6]).backward()
    part = own_stage(ctx, model)
    with group_of("car") as group:
        result = pipeline(ctx, group)
    torch.testing.assert_close(result, [parameter.grad for parameter in part.parameters()])


@on_ranks(2)
def test_a_failed_call_fails_the_backward(ctx):
    with group_of("car") as group:
        model = DistributedDataParallel(network(ctx), process_group=group)
        loss = model(batch(ctx, 0)).sum()

        def step():
            if ctx.rank == 0:
                loss.backward()
            else:
                dist.all_reduce(torch.ones(1, device=ctx.device), group=group)
            dist.barrier(group)

        with pytest.raises(RuntimeError, match="ranks disagree"):
            step()


def hugging_face(ctx, backend, folder):
    """The model takes the world, so this makes a new one."""
    from transformers import AutoModelForCausalLM

    place = {"rank": ctx.rank, "world_size": ctx.world_size}
    os.environ.update({name.upper(): str(value) for name, value in place.items()})
    os.environ["LOCAL_RANK"] = str(ctx.device.index or 0)
    world_of(ctx, backend or usual_backend(ctx), folder)
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    with torch.no_grad(), operators_run() as names:
        return model(torch.arange(10, device=ctx.device)[None]).logits.cpu(), names


@pytest.mark.slow
def test_hugging_face(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    unsharded = transformers.LlamaForCausalLM(config)
    unsharded.save_pretrained(tmp_path)
    with Ranks(2) as ranks:
        theirs, ours = (ranks.run(hugging_face, each, tmp_path)[0] for each in (None, "car"))
    torch.testing.assert_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[0], unsharded(torch.arange(10)[None]).logits)
    assert "mylib::car_allreduce_" in ours[1] - theirs[1]


@pytest.mark.parametrize("backend", ["car", "usual"])
@on_ranks(2)
def test_fsdp_with_a_codec(ctx, backend):
    from torch.distributed.fsdp import fully_shard

    layer = nn.Linear(32, 4, bias=False, device=ctx.device)
    xs = reference.inputs(ctx, (4, 32))
    with group_of(backend if backend == "car" else usual_backend(ctx)) as group:
        model = nn.Sequential(copy.deepcopy(layer))
        with pytest.raises(ValueError, match="call fully_shard"):
            mylib.fsdp.set_codec(model, "int4")
        fully_shard(model[0], mesh=mesh_of(ctx, group))
        with pytest.raises(ValueError, match="codec 'int3'"):
            mylib.fsdp.set_codec(model, "int3")
        mylib.fsdp.set_codec(model, "int4")
        # The weight's gradient is then the input itself.
        model(xs[ctx.rank].to(ctx.device)).trace().backward()
        expected = reference.reduce([reference_codec.round_trip(x, "int4") for x in xs], "avg")
        assert torch.equal(model[0].weight.grad.full_tensor().cpu(), expected)
        mylib.fsdp.set_codec(model, "none")
        model.zero_grad()
        model(xs[ctx.rank].to(ctx.device)).trace().backward()
        assert torch.equal(model[0].weight.grad.full_tensor().cpu(), reference.reduce(xs, "avg"))


@on_ranks(2)
def test_fsdp_between_replicas(ctx):
    from torch.distributed.fsdp import fully_shard

    xs = reference.inputs(ctx, (4, 32))
    mesh = dist.init_device_mesh(
        ctx.device.type,
        (2, 1),
        mesh_dim_names=("replicas", "shards"),
        backend_override={"replicas": ("car", mylib.BackendOptions(codec="int8")), "shards": "car"},
    )
    model = fully_shard(nn.Linear(32, 4, bias=False, device=ctx.device), mesh=mesh)
    if hasattr(model, "set_custom_all_reduce"):
        mylib.fsdp.set_codec(model, codec := "int4")
    else:
        codec = "int8"
        with pytest.warns(UserWarning, match="between replicas"):
            mylib.fsdp.set_codec(model, "int4")
    model(xs[ctx.rank].to(ctx.device)).trace().backward()
    assert torch.equal(model.weight.grad.to_local().cpu(), reference_codec.reduce(xs, codec, "avg"))
    for group in mesh.get_all_groups():
        dist.destroy_process_group(group)
