"""Our sharders beside TorchRec's own, in its real modules, optimizers and pipelines."""

import dataclasses
import tempfile
from datetime import timedelta

import pytest

pytest.importorskip("torchrec", reason="TorchRec is missing")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.distributed import embedding, embeddingbag, sharding_plan
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.streamable import Pipelineable

import mylib.torchrec
from mylib._communicator import names
from mylib.testing import on_ranks
from reference import calls_of

ROWS, DIM, FEATURES = [37, 11, 50], 16, ["a", "b", "c", "d"]
# The first table serves two features.
FEATURES_OF = [["a", "d"], ["b"], ["c"]]
PLANS = ["table", "one owner", "column", "row", "mixed"]


class Model(torch.nn.Module):
    def __init__(self, pooled, weighted):
        super().__init__()
        tables = [
            {"name": f"t{n}", "num_embeddings": rows, "embedding_dim": DIM, "feature_names": keys}
            for n, (rows, keys) in enumerate(zip(ROWS, FEATURES_OF, strict=True))
        ]
        if pooled:
            configs = [torchrec.EmbeddingBagConfig(**table) for table in tables]
            if not weighted:
                configs[1].pooling = torchrec.PoolingType.MEAN
            self.sparse = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
        else:
            configs = [torchrec.EmbeddingConfig(**table) for table in tables]
            self.sparse = torchrec.EmbeddingCollection(configs)
        self.pooled, self.dense = pooled, torch.nn.Linear(DIM, DIM)

    def forward(self, batch):
        found = self.sparse(batch.features)
        parts = [found[key] if self.pooled else found[key].values() for key in FEATURES]
        rows = self.dense(torch.cat(parts))
        # The loss changes if any two rows or columns change places.
        loss = (rows * torch.arange(rows.numel(), device=rows.device).view_as(rows).sin()).tanh()
        return loss.sum(), loss.sum().detach()


@dataclasses.dataclass
class Batch(Pipelineable):
    features: object

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device))

    def record_stream(self, stream):
        self.features.record_stream(stream)


def batch_of(ctx, step, size, weighted=False):
    generator = torch.Generator().manual_seed(100 * step + ctx.rank)
    lengths = torch.randint(4, (len(FEATURES), size), generator=generator)
    rows = [ROWS[0], ROWS[1], ROWS[2], ROWS[0]]
    values = torch.cat(
        [
            torch.randint(count, (int(each.sum()),), generator=generator)
            for count, each in zip(rows, lengths, strict=True)
        ]
    )
    weights = torch.rand(len(values), generator=generator) if weighted else None
    features = torchrec.KeyedJaggedTensor(FEATURES, values, weights, lengths.flatten(), stride=size)
    return Batch(features.to(ctx.device))


def plan_for(ctx, kind, kernel, pooled):
    last = ctx.world_size - 1
    if last == 0:
        return [sharding_plan.table_wise(0, compute_kernel=kernel)] * 3
    table, column, row = (
        lambda rank: sharding_plan.table_wise(rank, compute_kernel=kernel),
        lambda *ranks: sharding_plan.column_wise(list(ranks), compute_kernel=kernel),
        lambda: sharding_plan.row_wise(compute_kernel=kernel),
    )
    return {
        "table": [table(last), table(0), table(1)],
        "one owner": [table(1)] * 3,
        "column": [column(last, 0), column(0, 1), column(1, 1)],
        "row": [row()] * 3,
        # On the CPU, FBGEMM pools a replicated table's rows even if it is asked not to.
        "mixed": [row(), sharding_plan.data_parallel() if pooled else row(), column(0, 1)],
    }[kind]


def sharded(ctx, kind, sharder, pooled=True, weighted=False, kernel="fused", group=None):
    torch.manual_seed(0)
    model = Model(pooled, weighted)
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse,
        {f"t{n}": each for n, each in enumerate(plan_for(ctx, kind, kernel, pooled))},
        sharder=sharder,
        local_size=ctx.world_size,
        world_size=ctx.world_size,
        device_type=ctx.device.type,
    )
    return torchrec.distributed.DistributedModelParallel(
        model,
        ShardingEnv.from_process_group(group or dist.group.WORLD),
        ctx.device,
        ShardingPlan({"sparse": plan}),
        [sharder],
    )


def sharders(pooled=True, **ours):
    """Returns ours, and TorchRec's."""
    name = f"Embedding{'Bag' * pooled}CollectionSharder"
    options = {"fused_params": {"learning_rate": 0.1}}
    theirs = getattr(embeddingbag if pooled else embedding, name)
    return getattr(mylib.torchrec, name)(**ours, **options), theirs(**options)


def losses_of(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for batch in batches:
        optimizer.zero_grad()
        loss, _ = model(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def our_calls(role):
    return sum(calls_of(comm) for (name, _), comm in names.items() if name.endswith(f" {role}"))


def compared(ctx, kind, batches, pooled=True, **options):
    """Returns our losses, and those of TorchRec's sharder. Row-wise plans run on the "car" backend,
    since gloo takes no uneven batches there, and adds in an order of its own."""
    group = dist.new_group(backend="car" if kind in ("row", "mixed") else "gloo")
    try:
        return [
            losses_of(sharded(ctx, kind, sharder, pooled, **options, group=group), batches)
            for sharder in sharders(pooled)
        ]
    finally:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("kind", PLANS)
@pytest.mark.parametrize("case", ["pooled", "weighted", "dense", "uneven", "sequence"])
@on_ranks(2, 3, timeout=300)
def test_the_losses_are_torchrecs_own(ctx, case, kind):
    options = {"pooled": case != "sequence", "weighted": case == "weighted"}
    kernel = "dense" if case == "dense" else "fused"
    sizes = [6 + (ctx.rank * step if case in ("uneven", "sequence") else 0) for step in range(4)]
    batches = [batch_of(ctx, n, size, options["weighted"]) for n, size in enumerate(sizes)]
    ours, theirs = compared(ctx, kind, batches, **options, kernel=kernel)
    assert ours == theirs
    # Each step of each sharding gathers the sizes, sends the bags, and has a result and a gradient.
    assert our_calls("in") == our_calls("out") == 2 * len(batches) * (1 + (kind == "mixed"))


@pytest.mark.parametrize("kind", ["table", "row"])
@on_ranks(2, timeout=300)
def test_a_train_pipeline_keeps_our_exchanges(ctx, kind):
    def pipelined(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        pipeline, stream = TrainPipelineSparseDist(model, optimizer, ctx.device), iter(batches)
        return [pipeline.progress(stream).item() for _ in batches]

    batches = [batch_of(ctx, step, 5) for step in range(5)]
    ours, theirs = (pipelined(sharded(ctx, kind, sharder)) for sharder in sharders())
    assert ours == theirs
    assert our_calls("in") == our_calls("out") == 2 * len(batches)


@pytest.mark.parametrize("kind", ["table", "row"])
@on_ranks(2, timeout=300)
def test_a_rank_may_have_no_sample(ctx, kind):
    """The tables have weights, and so no mean, which TorchRec cannot take of an empty batch."""
    batches = [batch_of(ctx, step, 4 * ((ctx.rank + step) % 2), True) for step in range(3)]
    ours, theirs = compared(ctx, kind, batches, weighted=True)
    assert ours == theirs


@on_ranks(2, timeout=300)
def test_a_batch_that_varies_by_feature_falls_back(ctx):
    sizes = [2, 3, 1, 3]
    features = torchrec.KeyedJaggedTensor(
        FEATURES,
        torch.arange(sum(sizes)) + ctx.rank,
        lengths=torch.ones(sum(sizes), dtype=torch.int64),
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(FEATURES, torch.stack([torch.arange(3) % size for size in sizes])),
    )
    batches = [Batch(features.to(ctx.device))] * 2
    ours, theirs = (sharded(ctx, "table", sharder) for sharder in sharders())
    with pytest.warns(UserWarning, match="size varies by feature"):
        losses = losses_of(ours, batches)
    assert losses == losses_of(theirs, batches)


@pytest.mark.parametrize("case", ["column", "row", "sequence"])
@on_ranks(2, timeout=300)
def test_each_codec_is_used_in_its_direction(ctx, case):
    kind, pooled = ("table", False) if case == "sequence" else (case, True)
    batches = [batch_of(ctx, step, 8) for step in range(2)]
    exact, forward, backward = (
        losses_of(sharded(ctx, kind, sharders(pooled, **codecs)[0], pooled), batches)
        for codecs in [{}, {"codec": "int8"}, {"grad_codec": "int8"}]
    )
    assert (forward[0] != exact[0], backward[0] == exact[0], backward[1] != exact[1]) == (True,) * 3
    assert forward + backward == pytest.approx(2 * exact, abs=0.5), (exact, forward, backward)


@on_ranks(2, timeout=300)
def test_checkpoints_pass_between_the_sharders(ctx):
    ours, theirs = (sharded(ctx, "mixed", sharder) for sharder in sharders())
    losses_of(ours, [batch_of(ctx, 0, 4)])
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        dcp.save(ours.state_dict(), checkpoint_id=folder[0])
        dcp.load(state := theirs.state_dict(), checkpoint_id=folder[0])
        dist.barrier()
    theirs.load_state_dict(state)
    batches = [batch_of(ctx, 1, 4)]
    assert losses_of(theirs, batches) == losses_of(ours, batches)


@pytest.mark.parametrize("kind", ["table", "row"])
@on_ranks(2, timeout=300)
def test_an_index_outside_its_table_raises_on_all_ranks(ctx, kind):
    model = sharded(ctx, kind, sharders()[0])
    losses_of(model, [batch_of(ctx, 0, 6)])
    bad = batch_of(ctx, 1, 6)
    bad.features.values()[0] += 1000 * ctx.rank
    with pytest.raises(IndexError, match="the indices of rank 1 have"):
        model(bad)
    assert all(map(torch.isfinite, torch.tensor(losses_of(model, [batch_of(ctx, 2, 6)]))))


@on_ranks(2, timeout=300)
def test_torchrecs_own_codecs_keep_its_exchanges(ctx):
    codecs = {"qcomm_codecs_registry": get_qcomm_codecs_registry(QCommsConfig(CommType.FP16))}
    with pytest.warns(UserWarning, match="keeps TorchRec's exchanges, since it has TorchRec's own"):
        model = sharded(ctx, "table", sharders(**codecs)[0])
    losses_of(model, [batch_of(ctx, 0, 4)])
    assert our_calls("in") == 0
    with pytest.raises(ValueError, match="either grad_codec or qcomm_codecs_registry"):
        sharders(grad_codec="int8", **codecs)
    with pytest.raises(ValueError, match="codec must be one of"):
        sharders(codec="zip")


@on_ranks(1)
def test_one_rank_keeps_the_gradient_of_the_weights(ctx):
    def gradient_with(sharder):
        # TorchRec would lose it itself, if it had to put the keys into the tables' order.
        batch = Batch(batch_of(ctx, 0, 4, weighted=True).features.permute([0, 3, 1, 2]))
        weights = batch.features.weights().requires_grad_()
        losses_of(sharded(ctx, "table", sharder, weighted=True), [batch])
        return weights.grad

    ours, theirs = map(gradient_with, sharders())
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("backend", ["gloo", "car"])
@on_ranks(2)
def test_a_late_rank_is_named_at_the_groups_timeout(ctx, backend):
    group = dist.new_group(backend=backend, timeout=timedelta(seconds=3))
    model = sharded(ctx, "table", sharders()[0], group=group).module
    if ctx.rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            model(batch_of(ctx, 0, 4))
    dist.barrier()
    dist.destroy_process_group(group)
