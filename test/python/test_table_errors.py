"""Bad tables, indices and offsets are named, and never read."""

import pytest
import torch

import mylib
from mylib.testing import on_ranks
from reference_tables import embedding, embedding_bag, embedding_bags, ops

T = torch.tensor


def good(ctx):
    return {
        "shard": torch.ones(5, 4),
        "indices": T([0, 9]),
        "row_offset": 5 * ctx.rank,
        "num_rows": 10,
    }


def test_schemas():
    table = (
        'str format="dense", int? embedding_dim=None, ScalarType? out_dtype=None, '
        'str out_of_range="error"'
    )
    group = 'str group_name=""'
    operators = (
        ops.car_embedding,
        ops.car_embedding_bag,
        ops.car_embedding_bags,
        ops.car_sparse_allreduce,
    )
    assert [str(operator.default._schema) for operator in operators] == [
        "mylib::car_embedding(Tensor shard, Tensor indices, SymInt row_offset, SymInt num_rows, *, "
        f"{table}, {group}) -> Tensor",
        "mylib::car_embedding_bag(Tensor shard, Tensor indices, Tensor offsets, SymInt row_offset, "
        'SymInt num_rows, Tensor? per_sample_weights=None, *, str mode="sum", '
        "bool include_last_offset=False, int? padding_idx=None, "
        f'{table}, str codec="none", {group}) -> Tensor',
        "mylib::car_embedding_bags(Tensor[] shards, Tensor indices, Tensor offsets, "
        "SymInt[] row_offsets, SymInt[] num_rows, Tensor? per_sample_weights=None, *, "
        'str mode="sum", str[]? formats=None, int[]? embedding_dims=None, '
        'ScalarType? out_dtype=None, str out_of_range="error", str codec="none", '
        f"int? scatter_world_size=None, bool sparse=False, {group}) -> Tensor",
        "mylib::car_sparse_allreduce(Tensor indices, Tensor values, SymInt num_rows, *, "
        f'str op="sum", str codec="none", {group}) -> (Tensor indices_out, Tensor values_out)',
    ]


@on_ranks(2)
def test_bad_tables_leave_it_usable(ctx):
    packed = torch.zeros(5, 6, dtype=torch.uint8)
    cases = [
        ({"shard": torch.ones(5)}, "shard must have two dimensions"),
        ({"shard": packed}, "shard has a dtype that does not fit format 'dense'"),
        ({"format": "fused8"}, "shard has a dtype that does not fit format 'fused8'"),
        ({"format": "int4"}, "format 'int4'.*'tbe2'"),
        ({"shard": packed, "format": "fused8"}, "rows of 6 bytes.*does not fit format 'fused8'"),
        ({"shard": packed, "format": "fused4", "embedding_dim": 3}, "with embedding_dim 3"),
        ({"shard": packed, "format": "tbe4"}, "embedding_dim is needed"),
        ({"shard": packed, "format": "tbe4", "embedding_dim": 5}, "does not fit format 'tbe4'"),
        ({"embedding_dim": -1}, "does not fit format 'dense'"),
        ({"indices": T([0.0, 1])}, "indices must be int32 or int64"),
        ({"indices": T([0, 1], device="meta")}, "indices is on an unsupported device"),
        ({"out_dtype": torch.int32}, "out_dtype"),
        ({"out_dtype": torch.bool}, "out_dtype"),
        ({"out_of_range": "clamp"}, "out_of_range 'clamp'"),
        ({"row_offset": -1}, "row_offset and num_rows cannot be negative"),
    ]
    for arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            embedding(**good(ctx) | arguments)
        with pytest.raises(ValueError, match=message):
            embedding_bag(**good(ctx) | arguments, offsets=T([0]))
    assert (embedding(**good(ctx)) == 1).all()


def checked(comm, operator, **arguments):
    result = operator(**arguments, group_name=comm.name)
    comm.check()
    return result


@on_ranks(2)
def test_shards_that_do_not_tile_their_table(ctx):
    """On a GPU that fails the communicator."""
    on_cpu = ctx.device.type == "cpu"
    two = {"shards": [torch.ones(5, 4)] * 2, "indices": T([0, 9]), "offsets": T([0, 1, 2])}
    two |= {"row_offsets": [5 * ctx.rank] * 2, "num_rows": [10, 11]}
    cases = [(embedding_bags, two, "table 1 leave a gap")]
    for arguments, message in [
        ({"row_offset": 4 * ctx.rank}, "overlap: ranks 0 and 1 both have row 4"),
        ({"row_offset": 7 * ctx.rank}, "gap: no rank has rows 5 to 6"),
        ({"row_offset": 5 * ctx.rank + 1}, "gap: no rank has rows 0 to 0"),
        ({"num_rows": 12, "out_dtype": torch.half}, "gap: no rank has rows 10 to 11"),
    ]:
        cases.append((embedding, good(ctx) | arguments, message))
    for operator, arguments, message in cases:
        if on_cpu:
            with pytest.raises(ValueError, match=message):
                operator(**arguments)
            continue
        with mylib.init(name="doomed") as comm:
            assert operator(**arguments, group_name="doomed").isnan().all()
            with pytest.raises(RuntimeError, match="leave a gap or overlap"):
                comm.check()
    assert (checked(ctx.comm, embedding, **good(ctx)) == 1).all()


@on_ranks(1)
def test_a_lone_shard_must_be_the_whole_table(ctx):
    with pytest.raises(ValueError, match="gap: no rank has rows 5 to 9"):
        embedding(**good(ctx))


@on_ranks(2)
def test_bad_bags_leave_it_usable(ctx):
    for arguments, kind, message in [
        ({"indices": T([0, 10])}, IndexError, "indices has 10 at position 1.*num_rows is 10"),
        ({"indices": T([-1, 0])}, IndexError, "indices has -1"),
        ({"offsets": T([0, 2, 1])}, IndexError, "offsets has 1 at position 2"),
        ({"offsets": T([0, 3]), "out_of_range": "zero"}, IndexError, "offsets has 3"),
        ({"offsets": T([1])}, IndexError, "offsets has 1 at position 0"),
        ({"offsets": T([-1])}, IndexError, "offsets has -1"),
        ({"offsets": T(0)}, ValueError, "offsets must have one dimension"),
        ({"offsets": T([0])[:0], "include_last_offset": True}, ValueError, "offsets has 0 entries"),
        ({"indices": T([[0, 1]])}, ValueError, "indices must have one dimension"),
        ({"mode": "max"}, ValueError, "mode 'max'"),
        ({"padding_idx": 10}, ValueError, "padding_idx is 10"),
        ({"per_sample_weights": torch.ones(3)}, ValueError, "per_sample_weights is float32"),
        ({"per_sample_weights": torch.ones(2), "mode": "mean"}, ValueError, "for mode 'sum'"),
        ({"shard": torch.ones(5, 4).int()}, ValueError, "floating shard"),
        ({"codec": "int3"}, ValueError, "codec 'int3'"),
    ]:
        with pytest.raises(kind, match=message):
            checked(ctx.comm, embedding_bag, **good(ctx) | {"offsets": T([0])} | arguments)
    with pytest.raises(IndexError, match="indices has 10"):
        checked(ctx.comm, embedding, **good(ctx) | {"indices": T([[10]])})

    two = {"shards": [torch.ones(5, 4)] * 2, "indices": T([0, 9]), "offsets": T([0, 1, 2])}
    two |= {"row_offsets": [5 * ctx.rank] * 2, "num_rows": [10, 10]}
    for arguments, message in [
        ({"shards": [], "row_offsets": [], "num_rows": []}, "shards is empty"),
        ({"formats": ["dense"]}, "an entry for each of the 2 shards"),
        ({"formats": ["dense", "tbe4"]}, "table 1: shard has a dtype"),
        ({"indices": T([0], device="meta"), "offsets": T([0], device="meta")}, "indices is on an"),
        ({"offsets": T([0, 2])}, "as many bags for each of the 2 tables"),
        ({"scatter_world_size": 0}, "scatter_world_size must be the group's size, 2"),
        ({"scatter_world_size": 2}, "batch of 1, which cannot be scattered"),
    ]:
        with pytest.raises(ValueError, match=message):
            embedding_bags(**two | arguments)
    assert embedding_bags(**two).tolist() == [[1] * 8]


@pytest.mark.parametrize(
    "odd", [{"indices": T([9, 0])}, {"num_rows": 11}, {"shard": torch.ones(5, 4).half()}], ids=min
)
@on_ranks(2)
def test_ranks_that_disagree_all_raise(ctx, odd):
    comm = mylib.init(device=ctx.device, name="doomed")
    arguments = good(ctx) | (odd if ctx.rank else {}) | {"out_dtype": torch.float32}
    with pytest.raises(RuntimeError, match=r"disagree.*(embedding\(size=8|different indices)"):
        checked(comm, embedding, **arguments)


@on_ranks(2)
def test_a_bad_index_on_one_rank_of_the_cpu_never_pairs_up_with_the_earlier_call(ctx):
    mylib.init(device="cpu", name="doomed")
    if ctx.rank == 0:
        with pytest.raises(IndexError):
            ops.car_embedding(**good(ctx) | {"indices": T([0, 10])}, group_name="doomed")
    with pytest.raises(RuntimeError, match="refused"):
        ops.car_embedding(**good(ctx), group_name="doomed")
