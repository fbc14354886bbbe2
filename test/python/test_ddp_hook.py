"""The DDP hook: its codec, its error feedback and its state."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reference
import reference_codec
from groups import group_of, usual_backend
from mylib.ddp import CodecState, codec_hook
from mylib.testing import on_ranks

SHAPES = [(5, 31), (3,), (2, 3, 4, 5), (200,)]


class Probe(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, shapes, dtype=torch.float32):
        super().__init__()
        zeros = (torch.zeros(shape, dtype=dtype) for shape in shapes)
        self.weights = nn.ParameterList(
            x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in zeros
        )

    def forward(self, *gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((weight * gradient.conj()).real.sum() for weight, gradient in pairs)


def hooked(ctx, group, module, codec="int4", **options):
    model = DistributedDataParallel(module.to(ctx.device), process_group=group, bucket_cap_mb=5e-4)
    model.register_comm_hook(state := CodecState(model, codec, **options), codec_hook)
    return model, state


def step(ctx, model, seed, spoil=None):
    """Returns every rank's gradients by parameter, and what DDP made of them."""
    given = [
        reference.inputs(ctx, weight.shape, weight.dtype, seed * 10 + place)
        if not weight.is_complex()
        else [x * (1 - 2j) for x in reference.inputs(ctx, weight.shape, seed=seed)]
        for place, weight in enumerate(model.parameters())
    ]
    if spoil is not None:
        given[0][0].view(-1)[0] = spoil
    model.zero_grad()
    model(*(xs[ctx.rank].to(ctx.device) for xs in given)).backward()
    return given, [weight.grad.cpu() for weight in model.parameters()]


def residuals(ctx, state):
    return state.state_dict()["residuals"][f"rank{ctx.rank}"]


@pytest.mark.parametrize("error_feedback", [False, True])
@pytest.mark.parametrize("backend", ["car", "usual"])
@on_ranks(3)
def test_the_first_step_is_an_allreduce_with_the_codec(ctx, backend, error_feedback):
    with group_of(backend if backend == "car" else usual_backend(ctx)) as group:
        for codec, count in (("int8", 333), ("int4", 192), ("fp8", 5)):
            model, _ = hooked(ctx, group, Probe([(count,)]), codec, error_feedback=error_feedback)
            (xs,), (result,) = step(ctx, model, 0)
            assert torch.equal(result, reference_codec.reduce(xs, codec, "avg"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@on_ranks(3)
def test_feedback_loses_nothing(ctx, dtype):
    """What was delivered and what is still owed add up to what was given, for each parameter. DDP
    lays its buckets out anew after the first step."""
    with group_of("car") as group:
        model, state = hooked(ctx, group, Probe(SHAPES, dtype))
        missing = [0] * len(SHAPES)
        for seed in range(12):
            given, results = step(ctx, model, seed)
            for place, (xs, result) in enumerate(zip(given, results, strict=True)):
                missing[place] += sum(xs) / ctx.world_size - result
        for owed, expected in zip(residuals(ctx, state).values(), missing, strict=True):
            dist.all_reduce(total := owed.cpu().contiguous().clone())
            torch.testing.assert_close(total / ctx.world_size, expected, atol=1e-4, rtol=0)
            assert 0 < expected.abs().max() < 6


@on_ranks(2)
def test_an_overflow_shows_and_does_not_last(ctx):
    with group_of("car") as group:
        model, _ = hooked(ctx, group, Probe(SHAPES, torch.float16))
        assert not step(ctx, model, 0, spoil=torch.inf)[1][0].isfinite().all()
        given, results = step(ctx, model, 1)
        for xs, result in zip(given, results, strict=True):
            torch.testing.assert_close(result, sum(xs) / 2, atol=6, rtol=0)


@pytest.mark.parametrize("spoiled", [0, len(SHAPES) - 1])
@on_ranks(2)
def test_an_overflow_in_one_bucket_clears_the_residuals_of_all(ctx, spoiled):
    model, state = hooked(ctx, None, Probe(SHAPES))
    for seed in range(2):
        step(ctx, model, seed)
    gradients = [reference.random(shape).to(ctx.device) for shape in SHAPES]
    if ctx.rank == 1:
        gradients[spoiled].view(-1)[0] = torch.nan
    model(*gradients).backward()
    assert not any(residual.any() for residual in residuals(ctx, state).values())
    step(ctx, model, 2)
    assert all(residual.any() for residual in residuals(ctx, state).values())


@on_ranks(2)
def test_the_step_after_one_that_the_scaler_skips_is_right(ctx):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 8)).to(ctx.device)
    model, _ = hooked(ctx, None, copy.deepcopy(whole), "int8")
    scaler = torch.amp.GradScaler(ctx.device.type, init_scale=2.0**10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for seed, factor in enumerate([1, 1, 1 + 29 * ctx.rank, 1]):
        xs = [x.to(ctx.device) for x in reference.inputs(ctx, (16, 32), seed=seed)]
        xs = [x / x.std() for x in xs]
        optimizer.zero_grad()
        with torch.autocast(ctx.device.type, torch.float16):
            loss = model(xs[ctx.rank] * factor).float().square().sum(1).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**9
    whole(torch.cat(xs)).square().sum(1).mean().backward()
    for ours, exact in zip(model.parameters(), whole.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() < 0.03 * exact.grad.norm()


@on_ranks(2)
def test_with_a_scaler_the_residuals_follow_the_loss_scale(ctx):
    """Scales are powers of two, so a scaled run has exactly the bits of an unscaled one."""

    def run(scaler, steps, saved=None):
        model, state = hooked(ctx, None, Probe([(100,)]), scaler=scaler)
        if saved is not None:
            state.load_state_dict(saved)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for seed in steps:
            optimizer.zero_grad()
            x = reference.inputs(ctx, (100,), seed=seed)[ctx.rank].to(ctx.device)
            scaler.scale(model(x)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.module.weights[0].grad, state.state_dict()

    expected, _ = run(torch.amp.GradScaler(ctx.device.type, enabled=False), range(5))
    growing = torch.amp.GradScaler(ctx.device.type, init_scale=4, growth_interval=1)
    _, saved = run(growing, range(3))
    assert torch.equal(run(growing, range(3, 5), saved)[0], expected)
    assert growing.get_scale() == 4 * 2**5


@on_ranks(2)
def test_sparse_gradients_go_whole(ctx):
    with group_of("car") as group:
        model, _ = hooked(ctx, group, nn.Embedding(5, 2, sparse=True))
        (model(torch.tensor([ctx.rank, 4], device=ctx.device)) * 0.3).sum().backward()
        expected = torch.tensor([0.15, 0.15, 0, 0, 0.3]).expand(2, 5).t()
        assert torch.equal(model.module.weight.grad.to_dense().cpu(), expected)


@on_ranks(2)
def test_a_saved_state_goes_on_where_it_was(ctx):
    with group_of("car") as group:
        model, state = hooked(ctx, group, Probe([(100,)]))
        for seed in range(3):
            step(ctx, model, seed)
        torch.save(state.state_dict(), file := io.BytesIO())
        expected = step(ctx, model, 3)[1]

        model, state = hooked(ctx, group, Probe([(100,)]))
        assert not torch.equal(step(ctx, model, 3)[1][0], expected[0])
        state.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        assert torch.equal(step(ctx, model, 3)[1][0], expected[0])


@on_ranks(2)
def test_a_hooked_model_can_be_copied(ctx):
    model, state = hooked(ctx, None, Probe(SHAPES))
    step(ctx, model, 0)
    assert copy.deepcopy(model).state_dict().keys() == model.state_dict().keys()
    _, loaded = hooked(ctx, None, Probe(SHAPES))
    loaded.load_state_dict(copy.deepcopy(state))
    torch.testing.assert_close(residuals(ctx, loaded), residuals(ctx, state), atol=0, rtol=0)


@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(2)
def test_distributed_checkpoints_keep_each_ranks_own(ctx, tmp_path, replicas):
    from torch.distributed import checkpoint

    with group_of("car", [0]) as first, group_of("car", [1]) as second, group_of("car") as both:
        group = both if replicas == 2 else (first, second)[ctx.rank]
        model, saved = hooked(ctx, group, Probe(SHAPES))
        step(ctx, model, 0)
        checkpoint.save({"hook": saved}, checkpoint_id=tmp_path, process_group=both)
        _, loaded = hooked(ctx, group, Probe(SHAPES))
        checkpoint.load({"hook": loaded}, checkpoint_id=tmp_path, process_group=both)
        torch.testing.assert_close(residuals(ctx, loaded), residuals(ctx, saved), atol=0, rtol=0)


@on_ranks(2)
def test_version_1_loads_and_what_does_not_fit_changes_nothing(ctx):
    own = {"weights.0": torch.tensor([1.0, 2.0]), "weights.1": torch.tensor([3.0])}
    stored = {"version": 1, "world_size": 2, "residuals": {"rank0": own, "rank1": own}}

    def with_own(**changes):
        return stored | {"residuals": {f"rank{ctx.rank}": own | changes}}

    with group_of("car") as group:
        _, state = hooked(ctx, group, Probe([(2,), (1,)]))
        for message, bad in {
            "must come from": own,
            "version 2": stored | {"version": 2},
            "of 4 ranks": stored | {"world_size": 4},
            "each rank must save": stored | {"residuals": {f"rank{1 - ctx.rank}": own}},
            r"differ in the residuals \['extra'\]": with_own(extra=torch.ones(1)),
            r"'weights.1' must be a tensor of \[1\]": with_own(**{"weights.1": torch.ones(2)}),
        }.items():
            with pytest.raises(ValueError, match=message):
                state.load_state_dict(bad)
            assert not any(residual.any() for residual in residuals(ctx, state).values())
        state.load_state_dict(stored)
        torch.testing.assert_close(residuals(ctx, state), own, check_device=False)
        _, state = hooked(ctx, group, Probe([(2,), (1,)]), error_feedback=False)
        with pytest.raises(ValueError, match="need error_feedback=True"):
            state.load_state_dict(stored)


@on_ranks(2)
def test_bad_arguments(ctx):
    with group_of("car") as group:
        model, state = hooked(ctx, group, Probe([(2,)]))
        with pytest.raises(ValueError, match="model must be a DistributedDataParallel"):
            CodecState(model.module)
        with pytest.raises(ValueError, match="codec 'none'"):
            CodecState(model, "none")
        with pytest.raises(ValueError, match=r"scaler must be a torch\.amp\.GradScaler"):
            CodecState(model, scaler=2.0)
        other = DistributedDataParallel(Probe([(2,)]).to(ctx.device), process_group=group)
        other.register_comm_hook(state, codec_hook)
        with pytest.raises(ValueError, match="another model"):
            step(ctx, other, 0)
    os.environ["MYLIB_HOST_ID"] = f"host-{ctx.rank}"
    with group_of("gloo") as group, pytest.raises(NotImplementedError, match="codec_hook cannot"):
        CodecState(DistributedDataParallel(Probe([(2,)]), process_group=group))
    del os.environ["MYLIB_HOST_ID"]
