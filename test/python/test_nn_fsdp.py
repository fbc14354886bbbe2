"""FSDP2 over the layers of mylib.nn, with clipping, loss scaling and checkpoints."""

import types

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import mylib
from groups import world_of
from language_model import LanguageModel, loss_of, plan_with, whole_model
from mylib.testing import Ranks

MAX_NORM = 2.0
OVERFLOWING_STEP = 2


class Trainer:
    """Each step has two batches. `share` says which of them this rank takes."""

    def __init__(self, model, device, clip, share):
        self.model, self.clip, self.share = model, clip, share
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**8, growth_interval=2)

    def step(self, step, spoil):
        """Returns the gradients' norm, and the next loss scale."""
        self.optimizer.zero_grad()
        loss = sum(loss_of(self.model, seed=2 * step + batch) for batch in self.share)
        self.scaler.scale(loss / len(self.share)).backward()
        if step == OVERFLOWING_STEP and spoil:
            gradient = self.model.up.weight.grad
            getattr(gradient, "to_local", lambda: gradient)()[0, 0] = torch.inf
        self.scaler.unscale_(self.optimizer)
        norm = self.clip(self.model.parameters(), MAX_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return norm.item(), self.scaler.get_scale()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state):
        set_state_dict(
            *(self.model, self.optimizer),
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.scaler.load_state_dict(state["scaler"])


def mesh_of(ctx, shape, folder):
    world_of(ctx, "car", folder)
    mesh = dist.init_device_mesh(ctx.device.type, shape, mesh_dim_names=("dp", "tp"))
    mylib.init(mesh["tp"].get_group(), device=ctx.device)
    return mesh


def fully_sharded(model, mesh, dtensor=True):
    from torch.distributed.fsdp import fully_shard

    tp = mesh["tp"]
    options = {"dtensor": tp} if dtensor else {"group_name": tp.get_group().group_name}
    mylib.nn.parallelize(model, plan_with(**options))
    fully_shard(model.up, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def train(ctx, shape, steps, folder, checkpoint):
    mesh = mesh_of(ctx, shape, folder)
    share = [mesh["dp"].get_local_rank()] if shape[0] == 2 else [0, 1]
    model = fully_sharded(whole_model(ctx, seed=steps[0]), mesh)
    trainer = Trainer(model, ctx.device, mylib.nn.clip_grad_norm_, share)
    if steps[0] > 0:
        dcp.load({"run": trainer}, checkpoint_id=checkpoint)
    history = [trainer.step(step, spoil=ctx.rank == 3) for step in steps]
    if steps[0] == 0:
        dcp.save({"run": trainer}, checkpoint_id=checkpoint)
    return history, [parameter.full_tensor().detach().cpu() for parameter in model.parameters()]


def test_a_grid_of_2_by_2_follows_one_process_and_goes_on_with_3_ranks(tmp_path_factory):
    cpu, checkpoint = torch.device("cpu"), tmp_path_factory.mktemp("checkpoint")
    model = whole_model(types.SimpleNamespace(device=cpu))
    alone = Trainer(model, cpu, nn.utils.clip_grad_norm_, share=[0, 1])
    for shape, steps in [((2, 2), range(5)), ((1, 3), range(5, 8))]:
        history = [alone.step(step, spoil=True) for step in steps]
        assert min(norm for norm, _ in history) > MAX_NORM
        with Ranks(shape[0] * shape[1]) as ranks:
            folder = tmp_path_factory.mktemp("store")
            for found in ranks.run(train, shape, steps, folder, checkpoint):
                assert_close(found, (history, list(model.parameters())), atol=1e-4, rtol=1e-4)


def start_from_meta_and_clip_plain_layers(ctx, folder):
    mesh = mesh_of(ctx, (2, 2), folder)
    with torch.device("meta"):
        model = LanguageModel()
        model.head.weight = nn.Parameter(model.head.weight.detach())
    expected = mylib.nn.parallelize(whole_model(ctx), plan_with(dtensor=mesh["tp"]))
    fully_sharded(model, mesh).to_empty(device=ctx.device)
    for name in ("embed", "up", "down"):
        for layer in (each.get_submodule(name) for each in (model, expected)):
            torch.manual_seed(0)
            layer.reset_parameters()
        for ours, theirs in zip(
            *(each.get_submodule(name).parameters() for each in (model, expected)), strict=True
        ):
            assert torch.equal(ours.full_tensor(), theirs.full_tensor())

    whole, model = whole_model(ctx), fully_sharded(whole_model(ctx), mesh, dtensor=False)
    loss_of(model, seed=mesh["dp"].get_local_rank()).backward()
    (loss_of(whole, seed=0) / 2 + loss_of(whole, seed=1) / 2).backward()
    assert_close(
        mylib.nn.clip_grad_norm_(model.parameters(), 1),
        nn.utils.clip_grad_norm_(whole.parameters(), 1),
    )


def test_the_meta_device_and_plain_layers_on_a_grid(tmp_path):
    with Ranks(4) as ranks:
        ranks.run(start_from_meta_and_clip_plain_layers, tmp_path)
