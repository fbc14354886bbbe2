"""Torch's tools on the layers of mylib.nn: checkpoints, DDP, clipping, tied weights and meta."""

import copy
import functools
import io
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import mylib
from groups import group_of, usual_backend
from language_model import PLAN, loss_of, plan_with, whole_model
from mylib.nn import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedEmbeddingBag,
    VocabParallelEmbedding,
    clip_grad_norm_,
    parallelize,
)
from mylib.testing import on_ranks

KINDS = [ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, ShardedEmbeddingBag]
both_kinds = pytest.mark.parametrize("dtensor", [False, True], ids=["plain", "dtensor"])


def sharded_model(ctx, seed=0, **options):
    return parallelize(whole_model(ctx, seed), plan_with(**options))


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def placements(tensor):
    return getattr(tensor, "placements", None)


def assert_parts_of(whole, model, attribute="data"):
    """Each parameter of `model`, or its gradient, is this rank's part of that of `whole`."""
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        layer = model.get_submodule(name.rpartition(".")[0])
        offset = getattr(layer, "feature_offset", getattr(layer, "row_offset", 0))
        assert placements(getattr(ours, attribute)) == placements(ours), name
        found, expected = local(getattr(ours, attribute)), getattr(theirs, attribute)
        for dim, size in enumerate(found.shape):
            expected = expected.narrow(dim, offset if size < expected.shape[dim] else 0, size)
        assert_close(found, expected, msg=lambda why, name=name: f"{name}: {why}")


@both_kinds
@on_ranks(1, 2, 3)
def test_a_parallelized_model_has_the_unsharded_loss_and_gradients(ctx, dtensor):
    whole, model = whole_model(ctx), sharded_model(ctx, dtensor=dtensor)
    assert model.head.weight is model.embed.weight
    losses = [loss_of(each, seed=1) for each in (model, whole)]
    assert type(losses[0]) is torch.Tensor
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_parts_of(whole, model, "grad")


@on_ranks(3)
def test_dtensors_are_chunks_and_have_no_extra_state(ctx):
    whole, model = whole_model(ctx), sharded_model(ctx, dtensor=True)
    assert model.state_dict().keys() == whole.state_dict().keys()
    assert torch.equal(model.up.weight.to_local(), whole.up.weight.chunk(3)[ctx.rank])
    assert torch.equal(model.down.weight.to_local(), whole.down.weight.chunk(3, dim=1)[ctx.rank])
    copy.deepcopy(model).load_state_dict(model.state_dict())
    # The last rank gets no row of 4.
    bag = nn.EmbeddingBag(4, 8, device=ctx.device)
    dist.broadcast(bag.weight.detach(), 0)
    indices = torch.arange(4, device=ctx.device).view(2, 2)
    for format in ("dense", "fused8"):
        layer = ShardedEmbeddingBag.from_module(copy.deepcopy(bag), format=format, dtensor=True)
        assert len(layer.weight.to_local()) == [2, 2, 0][ctx.rank]
        assert_close(layer(indices), bag(indices), atol=0.03, rtol=0)


@on_ranks(3, timeout=600)
def test_a_model_of_dtensors_compiles(ctx):
    torch._dynamo.reset()
    whole, model = whole_model(ctx), sharded_model(ctx, dtensor=True)
    for each in (whole, torch.compile(model, backend="aot_eager", fullgraph=True)):
        loss_of(each, seed=1).backward()
    assert_parts_of(whole, model, "grad")


@on_ranks(3)
def test_a_checkpoint_of_dtensors_loads_on_fewer_ranks_and_unsharded(ctx, tmp_path):
    whole = whole_model(ctx)
    dcp.save(sharded_model(ctx, dtensor=True).state_dict(), checkpoint_id=tmp_path)
    unsharded = whole_model(ctx, seed=1)
    dcp.load(unsharded.state_dict(), checkpoint_id=tmp_path)
    assert_close(unsharded.state_dict(), whole.state_dict(), atol=0, rtol=0)
    with group_of("gloo", [0, 2]) as pair:
        if ctx.rank != 1:
            with mylib.init(pair, device=ctx.device, name="pair"):
                model = sharded_model(ctx, seed=1, dtensor=True, group_name="pair")
                dcp.load(model.state_dict(), checkpoint_id=tmp_path, process_group=pair)
                assert_parts_of(whole, model)


@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks(2)
def test_an_unsharded_state_dict_loads_into_dtensors(ctx, broadcast):
    if ctx.device.type == "cuda":
        pytest.skip("torch scatters it over the world, whose gloo backend is for the CPU")
    whole, model = whole_model(ctx), sharded_model(ctx, seed=1, dtensor=True)
    options = dcp_state.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    state = {} if broadcast and ctx.rank else dict(whole.state_dict())
    dcp_state.set_model_state_dict(model, state, options=options)
    assert_parts_of(whole, model)


def save_in_the_background(state, checkpoint_id, **options):
    with group_of("gloo") as group:
        saved = dcp.async_save(state, checkpoint_id=checkpoint_id, process_group=group, **options)
        return saved.result()


def save_with_a_writer(state, checkpoint_id):
    return save_in_the_background(state, None, storage_writer=dcp.FileSystemWriter(checkpoint_id))


@pytest.mark.parametrize("save", [dcp.save, save_in_the_background, save_with_a_writer])
@on_ranks(2)
def test_a_checkpoint_refuses_plain_shards_under_one_key(ctx, tmp_path, save):
    for kind in KINDS:
        layer, other = (kind(4, 6, device=ctx.device) for _ in range(2))
        with pytest.raises(BaseException, match=r"different shards of layer\.weight.*dtensor=True"):
            save({"layer": layer.state_dict()}, checkpoint_id=tmp_path / "one")
        folder = tmp_path / kind.__name__
        save({f"rank{ctx.rank}": layer.state_dict()}, checkpoint_id=folder)
        dcp.load({f"rank{ctx.rank}": other.state_dict()}, checkpoint_id=folder)
        assert torch.equal(other.weight, layer.weight)
        assert not any(b"mylib" in file.read_bytes() for file in folder.iterdir())
        with pytest.raises(dcp.CheckpointException, match="holds another rank's shard"):
            dcp.load({f"rank{1 - ctx.rank}": other.state_dict()}, checkpoint_id=folder)


@on_ranks(2)
def test_a_plain_state_dict_is_stored_as_plain_tensors(ctx):
    layer = RowParallelLinear(4, 2, device=ctx.device)
    torch.save(copy.deepcopy(layer.state_dict()), file := io.BytesIO())
    assert b"mylib" not in file.getvalue()
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["_extra_state"].tolist() == [1, 1, 2, 4, 2 * ctx.rank, 2]
    for value in layer.state_dict().values():
        value.copy_(0.9 * value)
    with pytest.raises(RuntimeError, match="saved from a layer without dtensor"):
        RowParallelLinear(4, 2, device=ctx.device, dtensor=True).load_state_dict(state)


def bags_and_a_linear(ctx, **options):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.EmbeddingBag(8, 4), nn.Linear(4, 2)).to(ctx.device)
    model = copy.deepcopy(whole)
    model[0] = ShardedEmbeddingBag.from_module(model[0], **options)
    return whole, model, torch.arange(8, device=ctx.device).view(4, 2)


@pytest.mark.parametrize("options", [{}, {"format": "fused8"}, {"dtensor": True}], ids=str)
@on_ranks(2)
def test_ddp_refuses_ranks_with_different_shards_and_leaves_them_whole(ctx, options):
    whole, model, indices = bags_and_a_linear(ctx, **options)
    with pytest.raises(ValueError, match=r"would mix up the shards of '0'.*process_group"):
        DistributedDataParallel(model)
    assert_close(model(indices), whole(indices), atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="would mix up the shards"):
        DistributedDataParallel(RowParallelLinear(4, 4, device=ctx.device))


@on_ranks(2)
def test_composable_ddp_refuses_ranks_with_different_shards(ctx):
    from torch.distributed._composable import replicate

    whole, model, indices = bags_and_a_linear(ctx)
    shard = model[0].weight.clone()
    with pytest.raises(ValueError, match="would mix up the shards of '0'"):
        replicate(model)(indices)
    assert torch.equal(model[0].weight, shard)
    whole, model, indices = bags_and_a_linear(ctx)
    assert_close(replicate(model, ignored_modules=[model[0]])(indices), whole(indices))


@on_ranks(2)
def test_ddp_names_the_remedy_for_dtensors(ctx):
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match=r"cannot take the DTensors.*fully_shard"):
        DistributedDataParallel(sharded_model(ctx, dtensor=True), process_group=alone)
    dist.destroy_process_group(alone)


@on_ranks(2)
def test_ddp_may_be_told_to_leave_the_shards_alone(ctx):
    whole, model, indices = bags_and_a_linear(ctx)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
    assert_close(DistributedDataParallel(model)(indices), whole(indices))
    whole, model, indices = bags_and_a_linear(ctx, format="fused8")
    wrapped = DistributedDataParallel(model, broadcast_buffers=False)
    assert_close(wrapped(indices), whole(indices), atol=0.02, rtol=0)


@on_ranks(4)
def test_ddp_over_ranks_that_hold_the_same_shard(ctx, tmp_path):
    whole = whole_model(ctx)
    pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], backend=usual_backend(ctx))
    with mylib.init(pair, device=ctx.device, name="pair"):
        model = sharded_model(ctx, group_name="pair")
        wrapped = DistributedDataParallel(model, process_group=replicas)
        loss_of(wrapped, seed=ctx.rank // 2).backward()
    (loss_of(whole, seed=0) / 2 + loss_of(whole, seed=1) / 2).backward()
    assert_parts_of(whole, model, "grad")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / str(ctx.rank % 2), process_group=replicas)
    for group in (pair, replicas):
        dist.destroy_process_group(group)


@on_ranks(2)
def test_fsdp_refuses_ranks_with_different_plain_shards(ctx, tmp_path):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, ctx.device.type)
    with pytest.raises(ValueError, match=r"different shards of a .*dtensor=mesh"):
        fully_shard(sharded_model(ctx), mesh=mesh)
    bare = {"store": dist.FileStore(str(tmp_path / "store"), 2), "rank": ctx.rank, "world_size": 2}
    with (
        mylib.init(device=ctx.device, name="bare", **bare),
        pytest.raises(ValueError, match="different shards"),
    ):
        fully_shard(sharded_model(ctx, group_name="bare"), mesh=mesh)


@pytest.mark.parametrize("norm_type", [1, 2.0, math.inf])
@both_kinds
@on_ranks(3)
def test_clipping_has_the_unsharded_norm(ctx, dtensor, norm_type):
    whole, model = whole_model(ctx), copy.deepcopy(sharded_model(ctx, dtensor=dtensor))
    for max_norm in (1e9, 0.01):
        for each in (whole, model):
            loss_of(each, seed=1).backward()
        norm = clip_grad_norm_(model.parameters(), max_norm, norm_type)
        assert type(norm) is torch.Tensor
        assert_close(norm, nn.utils.clip_grad_norm_(whole.parameters(), max_norm, norm_type))
        assert_parts_of(whole, model, "grad")


@on_ranks(2)
def test_clipping_knows_a_renamed_shard_and_keeps_nan(ctx):
    whole, model = whole_model(ctx), sharded_model(ctx)
    for each in (whole, model):
        prune.identity(each.up, "weight")
        parametrize.register_parametrization(each.down, "weight", nn.Identity())
        loss_of(each, seed=1).backward()
    expected = nn.utils.clip_grad_norm_(whole.parameters(), 1e9)
    assert_close(clip_grad_norm_(model.parameters(), 1e9), expected)
    for value in (math.inf, math.nan):
        model.zero_grad()
        model.up.bias.grad = torch.full_like(model.up.bias, value if ctx.rank else 1)
        norm = clip_grad_norm_(model.parameters(), 1, math.inf)
        assert norm.item() == pytest.approx(value, nan_ok=True)


@on_ranks(2)
def test_torchs_own_clipping_understands_dtensors(ctx):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(ctx.device)
    plan = {"0": ColumnParallelLinear.from_module, "2": RowParallelLinear.from_module}
    plan = {name: functools.partial(make, dtensor=True) for name, make in plan.items()}
    model, x = parallelize(copy.deepcopy(whole), plan), torch.randn(5, 4).to(ctx.device)
    for each in (whole, model):
        each(x).square().sum().backward()
        assert nn.utils.clip_grad_norm_(each.parameters(), 1) > 1
    assert_parts_of(whole, model, "grad")


@on_ranks(2)
def test_all_ranks_skip_a_step_that_overflows_in_one_dtensor(ctx):
    model = sharded_model(ctx, dtensor=True)
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=False)
    scaler = torch.amp.GradScaler(ctx.device.type, init_scale=4)
    scaler.scale(loss_of(model, seed=1)).backward()
    if ctx.rank == 1:
        model.up.weight.grad.to_local()[0, 0] = torch.inf
    # The norm's parameters are plain, and torch's scaler refuses such a mix without this.
    with implicit_replication():
        scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    for name, value in model.state_dict().items():
        assert torch.equal(local(value), local(before[name]))


@on_ranks(2)
def test_clipping_takes_sparse_and_missing_gradients(ctx):
    table = VocabParallelEmbedding(4, 9, sparse=True, device=ctx.device)
    unused = ColumnParallelLinear(2, 2, device=ctx.device)
    table(torch.tensor([0, 0, 0, 3, 3, 3, 3], device=ctx.device)).sum().backward()
    if ctx.rank == 0:
        unused.bias.grad = torch.full_like(unused.bias, 20)
    assert clip_grad_norm_([table.weight, *unused.parameters()], 5).item() == 25
    assert_close(clip_grad_norm_(table.weight, 5).item(), 3.0)
    assert clip_grad_norm_([], 1).item() == 0
    with pytest.raises(ValueError, match="norm_type"):
        clip_grad_norm_(table.weight, 1, 0)


@on_ranks(2)
def test_a_second_layer_from_one_parameter_warns(ctx):
    whole = whole_model(ctx)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        VocabParallelEmbedding.from_module(whole.embed)
        sharded_model(ctx)
    with pytest.warns(UserWarning, match="not tied.*parallelize") as caught:
        ColumnParallelLinear.from_module(whole.head)
    assert caught[0].filename == __file__


@on_ranks(2)
def test_a_bad_plan_changes_nothing(ctx):
    model = whole_model(ctx)
    before = list(model.modules())
    embed, row = VocabParallelEmbedding.from_module, RowParallelLinear.from_module
    for message, plan in {
        "'blocks.*', which matches no submodule": PLAN | {"blocks.*": row},
        "untie embed.weight from head.weight": {"embed": embed},
        "untie head.weight from embed.weight": {"embed": embed, "head": row},
        "must be a torch.nn.Linear": {"up": row, "norm": row},
        "must give a module for 'up'": {"up": id},
        "plan must map patterns": {"up": "colwise"},
    }.items():
        with pytest.raises(ValueError, match=message):
            parallelize(model, plan)
        assert list(model.modules()) == before
    assert parallelize(model.requires_grad_(False), {"e*d": embed}) is model
    assert_close(loss_of(model, seed=1), loss_of(whole_model(ctx), seed=1))


@both_kinds
@on_ranks(2)
def test_a_layer_made_on_the_meta_device_starts_as_any_other(ctx, dtensor):
    for kind in KINDS:
        torch.manual_seed(0)
        expected = kind(5, 7, device=ctx.device, dtensor=dtensor)
        with torch.device("meta"):
            layer = kind(5, 7, dtensor=dtensor)
        assert layer.weight.is_meta
        torch.manual_seed(0)
        layer.to_empty(device=ctx.device).reset_parameters()
        for ours, theirs in zip(layer.parameters(), expected.parameters(), strict=True):
            assert torch.equal(local(ours), local(theirs))
    with torch.device("meta"):
        table = nn.Embedding(5, 8)
    layer = VocabParallelEmbedding.from_module(table, format="fused8", dtensor=dtensor)
    layer.to_empty(device=ctx.device).reset_parameters()
    assert not layer(torch.arange(5, device=ctx.device)).any()


@on_ranks(2)
def test_a_pickled_layer_is_still_known_for_a_shard(ctx):
    layer = pickle.loads(pickle.dumps(ColumnParallelLinear(2, 2, False, device=ctx.device)))
    layer.weight.grad = torch.ones_like(layer.weight)
    assert clip_grad_norm_(layer.parameters(), 9).item() == 2


@on_ranks(2)
def test_bad_dtensor_arguments(ctx):
    kind = ctx.device.type
    grid = dist.init_device_mesh(kind, (2, 1), mesh_dim_names=("dp", "tp"))
    bare = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "name": "bare"}
    with ctx.device, mylib.init(device=ctx.device, **bare):
        for message, make in {
            "multiple_of is 2, but a DTensor": lambda: RowParallelLinear(
                6, 2, multiple_of=2, dtensor=True
            ),
            "sparse cannot": lambda: VocabParallelEmbedding(2, 2, sparse=True, dtensor=True),
            "must be a bool or a DeviceMesh": lambda: RowParallelLinear(2, 2, dtensor="yes"),
            "mesh of one dimension": lambda: RowParallelLinear(2, 2, dtensor=grid),
            r"call mylib\.init\(mesh": lambda: RowParallelLinear(2, 2, dtensor=grid["tp"]),
            "pass a DeviceMesh": lambda: RowParallelLinear(2, 2, group_name="bare", dtensor=True),
        }.items():
            with pytest.raises(ValueError, match=message):
                make()
