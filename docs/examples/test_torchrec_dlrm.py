"""Trains TorchRec's DLRM with our sharder, and serves it from int4 tables.

Run as a script, it prints the held-out loss with each codec.
"""

import pytest

pytest.importorskip("torchrec", reason="TorchRec is missing")

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM

import mylib
import mylib.torchrec
from mylib.testing import Context, Ranks, on_ranks

ROWS = [40 + 7 * table for table in range(26)]
KEYS = [f"f{table}" for table in range(26)]
DIM, DENSE, BATCH, BAG = 32, 13, 256, 2
TABLES = "sparse_arch.embedding_bag_collection"

Batch = tuple[Tensor, torchrec.KeyedJaggedTensor, Tensor]


def make_batch(ctx: Context, step: int, size: int = BATCH) -> Batch:
    """Each row of each table has a fixed effect on the odds of a click."""
    fixed, own = (torch.Generator().manual_seed(s) for s in (0, 1 + 64 * step + ctx.rank))
    dense = torch.randn(size, DENSE, generator=own)
    indices = [torch.randint(rows, (size, BAG), generator=own) for rows in ROWS]
    effects = [torch.randn(rows, generator=fixed) / 3 for rows in ROWS]
    logits = dense[:, 0] + sum(e[i].sum(1) for e, i in zip(effects, indices, strict=True))
    clicks = torch.bernoulli(logits.sigmoid(), generator=own)
    lengths = torch.full((len(ROWS) * size,), BAG)
    features = torchrec.KeyedJaggedTensor(KEYS, torch.cat(indices).flatten(), lengths=lengths)
    return dense.to(ctx.device), features.to(ctx.device), clicks.to(ctx.device)


def train(ctx: Context, codec: str, steps: int) -> DistributedModelParallel:
    torch.manual_seed(0)
    tables = torchrec.EmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(rows, DIM, name=key, feature_names=[key])
            for key, rows in zip(KEYS, ROWS, strict=True)
        ]
    )
    sharder = mylib.torchrec.EmbeddingBagCollectionSharder(
        codec=codec, grad_codec=codec, fused_params={"learning_rate": 10.0}
    )
    plan = sharding_plan.construct_module_sharding_plan(
        tables,
        {
            key: sharding_plan.table_wise(table % ctx.world_size, compute_kernel="fused")
            for table, key in enumerate(KEYS)
        },
        sharder=sharder,
        device_type=ctx.device.type,
    )
    model = DistributedModelParallel(
        DLRM(tables, DENSE, [DIM], [64, 1]),
        device=ctx.device,
        plan=ShardingPlan({TABLES: plan}),
        sharders=[sharder],
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for step in range(1, steps + 1):
        dense, features, clicks = make_batch(ctx, step)
        optimizer.zero_grad()
        log_loss(model(dense, features).squeeze(1), clicks).backward()
        optimizer.step()
    return model


def serve(ctx: Context, model: DistributedModelParallel, batch: Batch, codec: str) -> Tensor:
    """Returns the logits. Each rank quantizes the tables that it has trained."""
    dense, features, _ = batch
    state = model.state_dict()
    shards = [
        mylib.quantize_table(shard.tensor, "fused4")
        for key in KEYS
        for shard in state[f"{TABLES}.embedding_bags.{key}.weight"].local_shards()
    ]
    batches = [len(dense)] * ctx.world_size
    owners = [table % ctx.world_size for table in range(len(ROWS))]
    capacity = len(features.values()) * ctx.world_size
    offsets, indices, _ = torch.ops.mylib.car_jagged_alltoall(
        features.lengths(), features.values(), None, batches, owners, ROWS, capacity
    )
    pooled = torch.ops.mylib.car_pooled_lookup(
        *(shards, indices, offsets, batches, owners, [DIM] * len(ROWS)),
        formats=["fused4"] * len(shards),
        codec=codec,
    )
    dlrm = model.module
    joined = dlrm.inter_arch(dlrm.dense_arch(dense), pooled.view(len(dense), -1, DIM))
    return dlrm.over_arch(joined).squeeze(1)


def held_out_losses(ctx: Context, codec: str, steps: int) -> list[float]:
    """Returns the loss of the trained model, and that of its int4 tables."""
    model = train(ctx, codec, steps)
    dense, features, clicks = batch = make_batch(ctx, 0, 16 * BATCH)
    with torch.no_grad():
        logits = model(dense, features).squeeze(1), serve(ctx, model, batch, codec)
        losses = torch.stack([log_loss(each, clicks) for each in logits]).cpu()
    dist.all_reduce(losses)
    return (losses / ctx.world_size).tolist()


@on_ranks(2, timeout=300)
def test_the_model_learns_and_is_served_from_int4_tables(ctx: Context) -> None:
    trained, served = held_out_losses(ctx, "int8", steps=150)
    # Guessing gives 0.69.
    assert trained < 0.55
    assert served == pytest.approx(trained, abs=0.01)


if __name__ == "__main__":
    with Ranks(2) as ranks:
        for name in ("none", "bf16", "fp16", "fp8", "int8", "int6", "int4"):
            results = ranks.run(held_out_losses, name, 400, timeout=600)[0]
            print("| {} | {:.4f} | {:.4f} |".format(name, *results), flush=True)
