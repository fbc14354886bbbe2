"""The local part of a lookup's backward. To it, a plain lookup is one of bags with one index.

It takes neighbouring tables of one width and dtype at once, as if their shards were one.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mylib._formats import dequantize


class Tables(NamedTuple):
    """What the gradients need to know besides the shards."""

    row_offsets: Sequence[int]
    num_rows: Sequence[int]
    format: str = "dense"
    padding_idx: int | None = None
    """Only a single table has one."""
    mean: bool = False


def _summed_in(grad: Tensor, shard: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(grad.dtype, shard.dtype), torch.float32)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _of_each(table: Tensor, columns: list[list[int]]) -> Sequence[Tensor | int]:
    """Looks each of the numbers in `table` up in each of the columns."""
    if len(columns[0]) == 1:
        return [column[0] for column in columns]
    if is_capturing(table):
        # A graph cannot hold a copy from the host's ordinary memory.
        values = [table.new_full((), value) for column in columns for value in column]
        return torch.stack(values).view(len(columns), -1)[:, table].unbind()
    return table.new_tensor(columns)[:, table].unbind()


def _row_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    tables: Tables,
    for_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns rows of the joined shards, with repeats and table by table, the gradient of each, and
    that of the weights.

    `offsets` ends with the last bag's end, and need not start at 0. On a GPU it may be bad.
    """
    batch, count, wide = len(grad), len(indices), _summed_in(grad, shards[0])
    starts = list(itertools.accumulate(map(len, shards), initial=0))
    bag_count, dim = batch * len(shards), grad.shape[1] // len(shards)
    weights_grad = grad.new_zeros(count if for_weights else 0, dtype=wide)
    # In a CUDA graph no size may depend on the data. So there every index gets a row, of zeros if
    # it is not this rank's.
    fixed = is_capturing(grad)
    first, last = (0, count) if fixed else offsets[[0, -1]].clamp(0, count).tolist()
    last = max(first, last) if batch and starts[-1] else first
    places = torch.arange(first, last, device=grad.device)
    chosen = indices[first:last].long()
    bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    counted = (bags >= 0) & (bags < bag_count)
    bags = bags.clamp(0, bag_count - 1)
    if tables.padding_idx is not None:
        counted &= chosen != tables.padding_idx % tables.num_rows[0]
    sizes = bags.new_zeros(bag_count).index_add_(0, bags, counted.long()) if tables.mean else None
    ends = [
        min(begin + len(shard), rows)
        for begin, shard, rows in zip(tables.row_offsets, shards, tables.num_rows, strict=True)
    ]
    begin, end, start = _of_each(bags // max(batch, 1), [[*tables.row_offsets], ends, starts[:-1]])
    own = counted & (chosen >= begin) & (chosen < end)
    rows = chosen - begin + start
    if fixed:
        rows = torch.where(own, rows, places % max(starts[-1], 1))
    else:
        (kept,) = own.nonzero(as_tuple=True)
        rows, places, bags, own = rows[kept], places[kept], bags[kept], own[kept]

    by_table = grad.unflatten(1, (len(shards), dim))
    values = by_table[bags % max(batch, 1), bags // max(batch, 1)].to(wide)
    if for_weights:
        (shard,) = shards
        products = values * dequantize(shard[rows], tables.format, dim)
        weights_grad[places] = products.sum(1).where(own, 0)
    if weights is not None:
        values = values * weights[places, None].to(wide)
    if sizes is not None:
        values = values / sizes[bags, None]
    return rows, values.where(own[:, None], 0) if fixed else values, weights_grad


def sparse_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_weights: bool,
    tables: Tables,
) -> tuple[list[Tensor], Tensor]:
    """Those of the shards, with repeated rows, and that of the weights, which needs one table."""
    if is_capturing(grad):
        raise RuntimeError(
            "a sparse gradient cannot be captured in a CUDA graph, since its size depends on the "
            "indices; use sparse=False"
        )
    rows, values, weights_grad = _row_gradients(
        grad, shards, indices, offsets, weights, tables, for_weights
    )
    values, counts = values.to(shards[0].dtype), [len(rows)]
    if len(shards) > 1:
        starts = rows.new_tensor(list(itertools.accumulate(map(len, shards), initial=0)))
        # Bad offsets on a GPU may have mixed the tables up.
        table, order = (torch.searchsorted(starts, rows, right=True) - 1).sort(stable=True)
        rows, values = rows[order] - starts[table], values[order]
        counts = table.bincount(minlength=len(shards)).tolist()
    parts = zip(rows[None].split(counts, 1), values.split(counts), shards, strict=True)
    return [
        torch.sparse_coo_tensor(its_rows, its_values, shard.shape, check_invariants=False)
        for its_rows, its_values, shard in parts
    ], weights_grad


# An operator, so that the compiler need not trace sizes that depend on the indices.
@torch.library.custom_op("_mylib::joined_bag_gradients", mutates_args=())
def dense_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_weights: bool,
    for_shards: bool,
    row_offsets: Sequence[int],
    num_rows: Sequence[int],
    format: str,
    padding_idx: int | None,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    """That of the joined shards, and that of the weights, which needs one table. One that is not
    wanted is empty."""
    tables = Tables(row_offsets, num_rows, format, padding_idx, mean)
    rows, values, weights_grad = _row_gradients(
        grad, shards, indices, offsets, weights, tables, for_weights
    )
    if not for_shards:
        return shards[0].new_empty(0), weights_grad
    count = sum(map(len, shards))
    if values.is_cuda and values.numel():
        # There index_add_ sums in another order on each run.
        sums = torch.ops.aten.embedding_dense_backward(values, rows, count, -1, False)
    else:
        sums = values.new_zeros(count, shards[0].shape[1]).index_add_(0, rows, values)
    return sums.to(shards[0].dtype), weights_grad


@dense_gradients.register_fake
def _fake_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_weights: bool,
    for_shards: bool,
    *tables: object,
) -> tuple[Tensor, Tensor]:
    shape = sum(shard.shape[0] for shard in shards), shards[0].shape[1]
    return (
        shards[0].new_empty(shape if for_shards else 0),
        grad.new_empty(indices.numel() if for_weights else 0, dtype=_summed_in(grad, shards[0])),
    )


# Torch's compile cache outlives an upgrade of mylib, and its backward graphs may call this form.
@torch.library.custom_op("_mylib::bag_gradients", mutates_args=())
def _gradients_of_one_table(
    grad: Tensor,
    shard: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_shard: bool,
    for_weights: bool,
    row_offset: int,
    num_rows: int,
    format: str,
    padding_idx: int | None,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    tables = Tables([row_offset], [num_rows], format, padding_idx, mean)
    return dense_gradients(
        grad, [shard], indices, offsets, weights, for_weights, for_shard, *tables
    )
