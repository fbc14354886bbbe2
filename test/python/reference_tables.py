"""Tables, their shards, and what plain torch makes of their rows."""

import torch

import mylib

QUANTIZED = ["fused8", "fused4", "fused2", "tbe8", "tbe4", "tbe2"]
FORMATS = ["dense", *QUANTIZED]

embedding = torch.ops.mylib.car_embedding
embedding_bag = torch.ops.mylib.car_embedding_bag
embedding_bags = torch.ops.mylib.car_embedding_bags
sparse_allreduce = torch.ops.mylib.car_sparse_allreduce


def on_cpu(ctx):
    """The world's CPU communicator, wherever the ranks are placed."""
    return ctx.comm if ctx.device.type == "cpu" else mylib.init(device="cpu")


def seeded(seed):
    return {"generator": torch.Generator().manual_seed(seed)}


def values_of(table, format, dim):
    if format == "dense":
        return table
    bits = int(format[-1])
    if format.startswith("fused"):
        kind = "byte" if bits == 8 else f"{bits}bit"
        return getattr(torch.ops.quantized, f"embedding_bag_{kind}_unpack")(table.contiguous())
    scale, bias = table[:, :4].contiguous().view(torch.float16).float().t()[..., None]
    starts = torch.arange(dim) * bits
    return (table[:, 4 + starts // 8] >> starts % 8 & (2**bits - 1)) * scale + bias


def make_table(rows, dim, format="dense", seed=0):
    """The stored table, its values, and the options that describe it."""
    table = mylib.quantize_table(torch.randn(rows, dim, **seeded(seed)), format)
    options = {"format": format}
    if format.startswith("tbe"):
        table = torch.nn.functional.pad(table, (0, -table.shape[1] % 16), value=255)
        options["embedding_dim"] = dim
    return table, values_of(table, format, dim), options


def shard_of(ctx, table):
    """Uneven shares, in the reverse of the ranks' order. Returns the rows and their offset."""
    place = ctx.world_size - 1 - ctx.rank
    begin, end = (len(table) * part**2 // ctx.world_size**2 for part in (place, place + 1))
    return table[begin:end].clone(), begin


def make_bags(count, rows, seed=0):
    """Indices, and offsets with the last bag's end. Some bags are empty."""
    sizes = torch.randint(0, 7, (count,), **seeded(seed))
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    return torch.randint(rows, (int(offsets[-1]),), **seeded(seed + 1)), offsets


def pooled(values, indices, offsets, weights=None, **options):
    options.setdefault("mode", "sum")
    return torch.nn.functional.embedding_bag(
        indices, values, offsets, per_sample_weights=weights, include_last_offset=True, **options
    )


def join(bags):
    """Several tables' indices and offsets, in the jagged layout."""
    sizes = torch.cat([offsets.diff() for _, offsets in bags])
    return torch.cat([indices for indices, _ in bags]), torch.cat(
        [sizes[:0].new_zeros(1), sizes.cumsum(0)]
    )
